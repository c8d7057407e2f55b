"""Functions that return configs. They touch no network."""

import contextlib
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path

from bridge.errors import BridgeError, did_you_mean
from bridge.recipes import deepseek, llama, llama4, qwen, qwen_vl, wan
from bridge.recipes.generic import finetune, lora, pretrain
from bridge.training.config import Config

RECIPES: dict[str, Callable[[], Config]] = {"pretrain": pretrain, "finetune": finetune, "lora": lora}


def __getattr__(name: str) -> Callable[[], Config]:
    with contextlib.suppress(KeyError):
        return RECIPES[name.replace("_finetune_config", "_sft_config").replace("_peft_config", "_lora_config")]
    raise AttributeError(f"{name} is not a recipe. {did_you_mean(name, RECIPES)}")


for _family in (llama, llama4, qwen, qwen_vl, deepseek, wan):
    RECIPES |= {name: item for name, item in vars(_family).items() if name.endswith("_config")}
    vars(_family)["__getattr__"] = __getattr__  # Megatron-Bridge's scripts import those spellings from a family


def load_recipe(name: str) -> Config:
    """Call a recipe by its name, or as `my.module:function`."""
    if ":" in name and (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    try:
        recipe = pkgutil.resolve_name(name) if ":" in name else __getattr__(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise BridgeError(f"The recipe was not found (see `bridge recipes`): {error}") from None
    if not callable(recipe) or not isinstance(config := recipe(), Config):
        raise BridgeError(f"{name} is not a recipe: it must be a function that returns a bridge.Config.")
    return config
