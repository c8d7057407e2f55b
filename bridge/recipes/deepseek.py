"""DeepSeek-V3, laid out for GPUs of 80 GB."""

from bridge.recipes.generic import finetune, layout, lora, pretrain
from bridge.training.config import Config


def deepseek_v3_pretrain_config() -> Config:
    return pretrain("deepseek-ai/DeepSeek-V3", **layout(tp=2, pp=16, ep=32), recompute_granularity="full")


def deepseek_v3_sft_config() -> Config:
    return finetune("deepseek-ai/DeepSeek-V3", **layout(tp=2, pp=16, ep=32), recompute_granularity="full")


def deepseek_v3_lora_config() -> Config:
    return lora("deepseek-ai/DeepSeek-V3", **layout(tp=2, pp=8, ep=8), recompute_granularity="full")
