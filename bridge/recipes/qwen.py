"""Qwen2, Qwen2.5 and Qwen3, laid out for GPUs of 80 GB."""

from bridge.recipes.generic import finetune, layout, lora, pretrain
from bridge.training.config import Config


def qwen2_7b_pretrain_config() -> Config:
    return pretrain("Qwen/Qwen2-7B", **layout(tp=2))


def qwen2_7b_sft_config() -> Config:
    return finetune("Qwen/Qwen2-7B-Instruct", **layout(tp=2))


def qwen2_72b_pretrain_config() -> Config:
    return pretrain("Qwen/Qwen2-72B", **layout(tp=8, pp=4))


def qwen2_72b_sft_config() -> Config:
    return finetune("Qwen/Qwen2-72B-Instruct", **layout(tp=8, pp=4))


def qwen25_500m_pretrain_config() -> Config:
    return pretrain("Qwen/Qwen2.5-0.5B")


def qwen25_500m_sft_config() -> Config:
    return finetune("Qwen/Qwen2.5-0.5B-Instruct")


def qwen25_1p5b_pretrain_config() -> Config:
    return pretrain("Qwen/Qwen2.5-1.5B")


def qwen25_1p5b_sft_config() -> Config:
    return finetune("Qwen/Qwen2.5-1.5B-Instruct")


def qwen25_7b_pretrain_config() -> Config:
    return pretrain("Qwen/Qwen2.5-7B", **layout(tp=2))


def qwen25_7b_sft_config() -> Config:
    return finetune("Qwen/Qwen2.5-7B-Instruct", **layout(tp=2))


def qwen25_14b_pretrain_config() -> Config:
    return pretrain("Qwen/Qwen2.5-14B", **layout(tp=4))


def qwen25_14b_sft_config() -> Config:
    return finetune("Qwen/Qwen2.5-14B-Instruct", **layout(tp=4))


def qwen25_32b_pretrain_config() -> Config:
    return pretrain("Qwen/Qwen2.5-32B", **layout(tp=8, pp=2))


def qwen25_32b_sft_config() -> Config:
    return finetune("Qwen/Qwen2.5-32B-Instruct", **layout(tp=8, pp=2))


def qwen25_72b_pretrain_config() -> Config:
    return pretrain("Qwen/Qwen2.5-72B", **layout(tp=8, pp=4))


def qwen25_72b_sft_config() -> Config:
    return finetune("Qwen/Qwen2.5-72B-Instruct", **layout(tp=8, pp=4))


def qwen3_600m_pretrain_config() -> Config:
    return pretrain("Qwen/Qwen3-0.6B")


def qwen3_600m_sft_config() -> Config:
    return finetune("Qwen/Qwen3-0.6B")


def qwen3_1p7b_pretrain_config() -> Config:
    return pretrain("Qwen/Qwen3-1.7B")


def qwen3_1p7b_sft_config() -> Config:
    return finetune("Qwen/Qwen3-1.7B")


def qwen3_4b_pretrain_config() -> Config:
    return pretrain("Qwen/Qwen3-4B", **layout(tp=2))


def qwen3_4b_sft_config() -> Config:
    return finetune("Qwen/Qwen3-4B", **layout(tp=2))


def qwen3_8b_pretrain_config() -> Config:
    return pretrain("Qwen/Qwen3-8B", **layout(tp=4))


def qwen3_8b_sft_config() -> Config:
    return finetune("Qwen/Qwen3-8B", **layout(tp=4))


def qwen3_14b_pretrain_config() -> Config:
    return pretrain("Qwen/Qwen3-14B", **layout(tp=8))


def qwen3_14b_sft_config() -> Config:
    return finetune("Qwen/Qwen3-14B", **layout(tp=8))


def qwen3_32b_pretrain_config() -> Config:
    return pretrain("Qwen/Qwen3-32B", **layout(tp=8, pp=2))


def qwen3_32b_sft_config() -> Config:
    return finetune("Qwen/Qwen3-32B", **layout(tp=8, pp=2))


def qwen3_8b_lora_config() -> Config:
    return lora("Qwen/Qwen3-8B")


def qwen3_32b_lora_config() -> Config:
    return lora("Qwen/Qwen3-32B", **layout(tp=4))


def qwen3_30b_a3b_pretrain_config() -> Config:
    return pretrain("Qwen/Qwen3-30B-A3B", **layout(tp=2, pp=2, ep=8))


def qwen3_30b_a3b_sft_config() -> Config:
    return finetune("Qwen/Qwen3-30B-A3B", **layout(tp=2, pp=2, ep=8))


def qwen3_30b_a3b_lora_config() -> Config:
    return lora("Qwen/Qwen3-30B-A3B", **layout(tp=2, ep=4))


def qwen3_235b_a22b_pretrain_config() -> Config:
    return pretrain("Qwen/Qwen3-235B-A22B", **layout(tp=4, pp=16, ep=8))


def qwen3_235b_a22b_sft_config() -> Config:
    return finetune("Qwen/Qwen3-235B-A22B", **layout(tp=4, pp=16, ep=8))


def qwen3_235b_a22b_lora_config() -> Config:
    return lora("Qwen/Qwen3-235B-A22B", **layout(tp=4, pp=2, ep=8), recompute_granularity="full")
