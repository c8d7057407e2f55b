import bridge.runtime.preload  # isort: skip

import diffusers.models.transformers.transformer_wan  # noqa: F401
import peft  # noqa: F401
import transformers.models.llama.modeling_llama  # noqa: F401

import bridge.preflight.comparison
import bridge.training.setup  # noqa: F401
