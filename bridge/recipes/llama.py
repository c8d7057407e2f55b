"""Llama 3.x and Mistral, laid out for GPUs of 80 GB."""

from bridge.recipes.generic import finetune, layout, lora, pretrain
from bridge.training.config import Config


def llama32_1b_pretrain_config() -> Config:
    return pretrain("meta-llama/Llama-3.2-1B", seq_length=8192)


def llama32_1b_sft_config() -> Config:
    return finetune("meta-llama/Llama-3.2-1B-Instruct")


def llama32_3b_pretrain_config() -> Config:
    return pretrain("meta-llama/Llama-3.2-3B", seq_length=8192)


def llama32_3b_sft_config() -> Config:
    return finetune("meta-llama/Llama-3.2-3B-Instruct")


def llama3_8b_pretrain_config() -> Config:
    return pretrain("meta-llama/Meta-Llama-3-8B", seq_length=8192, **layout(tp=2))


def llama3_8b_sft_config() -> Config:
    return finetune("meta-llama/Meta-Llama-3-8B-Instruct", **layout(tp=2))


def llama3_70b_pretrain_config() -> Config:
    return pretrain("meta-llama/Meta-Llama-3-70B", seq_length=8192, **layout(tp=8, pp=4, vp=5))


def llama3_70b_sft_config() -> Config:
    return finetune("meta-llama/Meta-Llama-3-70B-Instruct", **layout(tp=8, pp=4))


def llama31_8b_pretrain_config() -> Config:
    return pretrain("meta-llama/Llama-3.1-8B", seq_length=8192, **layout(tp=2))


def llama31_8b_sft_config() -> Config:
    return finetune("meta-llama/Llama-3.1-8B-Instruct", **layout(tp=2))


def llama31_70b_pretrain_config() -> Config:
    return pretrain("meta-llama/Llama-3.1-70B", seq_length=8192, **layout(tp=8, pp=4, vp=5))


def llama31_70b_sft_config() -> Config:
    return finetune("meta-llama/Llama-3.1-70B-Instruct", **layout(tp=8, pp=4))


def llama31_405b_pretrain_config() -> Config:
    return pretrain("meta-llama/Llama-3.1-405B", seq_length=8192, **layout(tp=8, pp=16, cp=2))


def llama31_405b_sft_config() -> Config:
    return finetune("meta-llama/Llama-3.1-405B-Instruct", **layout(tp=8, pp=16), recompute_granularity="selective")


def mistral_7b_pretrain_config() -> Config:
    return pretrain("mistralai/Mistral-7B-v0.1", seq_length=8192, **layout(cp=2))


def mistral_7b_sft_config() -> Config:
    return finetune("mistralai/Mistral-7B-Instruct-v0.1", **layout(tp=2))


def llama33_70b_sft_config() -> Config:
    return finetune("meta-llama/Llama-3.3-70B-Instruct", **layout(tp=8, pp=4))


def llama32_1b_lora_config() -> Config:
    return lora("meta-llama/Llama-3.2-1B-Instruct")


def llama31_8b_lora_config() -> Config:
    return lora("meta-llama/Llama-3.1-8B-Instruct")


def llama31_70b_lora_config() -> Config:
    return lora("meta-llama/Llama-3.1-70B-Instruct", **layout(tp=8))


def llama31_405b_lora_config() -> Config:
    return lora("meta-llama/Llama-3.1-405B-Instruct", **layout(tp=8, pp=4), recompute_granularity="full")
