import bridge.runtime.preload  # isort: skip

import peft  # noqa: F401
import transformers.models.llama.modeling_llama  # noqa: F401

import bridge.preflight.comparison
import bridge.training.setup  # noqa: F401
