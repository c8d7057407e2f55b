"""Train Hugging Face models on Megatron-Core."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bridge.api import finetune as finetune
    from bridge.api import pretrain as pretrain
    from bridge.auto import AutoBridge as AutoBridge
    from bridge.errors import BridgeError as BridgeError
    from bridge.errors import Preempted as Preempted
    from bridge.models.decoder import Decoder as Decoder
    from bridge.models.families import Family as Family
    from bridge.models.families import register_family as register_family
    from bridge.training.config import Config as Config

# Imported on first use: torch takes seconds, and `bridge --help` should not.
_HOMES = {
    "AutoBridge": "auto",
    "BridgeError": "errors",
    "Config": "training.config",
    "Decoder": "models.decoder",
    "Family": "models.families",
    "Preempted": "errors",
    "finetune": "api",
    "pretrain": "api",
    "register_family": "models.families",
}
__all__ = [*_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bridge' has no attribute {name!r}")
    return getattr(importlib.import_module(f"bridge.{_HOMES[name]}"), name)
