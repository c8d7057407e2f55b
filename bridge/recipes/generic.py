"""Recipes for any supported model."""

from typing import Any

from bridge.models.config import ModelConfig
from bridge.peft import LoRA
from bridge.training.config import Config


def finetune(hf_path: str | None = None, **model: Any) -> Config:
    """Train all weights of any supported --hf-path."""
    return Config(model=ModelConfig(hf_path, **model))


def pretrain(hf_path: str | None = None, **model: Any) -> Config:
    """Train the architecture of any supported --hf-path from random weights."""
    config = finetune(hf_path, load_weights=False, **model)
    config.train.global_batch_size = 512
    config.optimizer.lr = 3e-4
    return config


def lora(hf_path: str | None = None, **model: Any) -> Config:
    """Train a LoRA adapter for any supported --hf-path."""
    config = finetune(hf_path, **model)
    config.peft = LoRA()
    config.optimizer.lr, config.optimizer.weight_decay = 1e-4, 0.0
    return config


def layout(tp: int = 1, pp: int = 1, vp: int | None = None, cp: int = 1, ep: int = 1) -> dict[str, Any]:
    return {
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "virtual_pipeline_model_parallel_size": vp,
        "context_parallel_size": cp,
        "expert_model_parallel_size": ep,
        "expert_tensor_parallel_size": 1 if ep > 1 else None,
    }
