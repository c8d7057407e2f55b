"""LoRA, as one transformation of a built model."""

from bridge.peft.lora import LoRA

__all__ = ["LoRA"]
