"""The slow imports, done once for all of a rehearsal's contenders."""

import importlib
import warnings

from bridge.runtime.megatron import import_quietly

warnings.simplefilter("ignore")
import_quietly()
for module in (
    *("benchmarks.race", "bridge.training.engine", "peft", "transformers.trainer"),
    "diffusers.models.transformers.transformer_wan",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("llama", "qwen3", "qwen3_moe", "qwen3_vl")),
):
    importlib.import_module(module)
