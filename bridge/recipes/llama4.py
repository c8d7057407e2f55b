"""Llama 4, laid out for GPUs of 80 GB."""

from bridge.recipes.generic import finetune, layout, lora
from bridge.training.config import Config


def llama4_scout_sft_config() -> Config:
    return finetune("meta-llama/Llama-4-Scout-17B-16E-Instruct", **layout(tp=4, pp=4, ep=16))


def llama4_scout_lora_config() -> Config:
    return lora("meta-llama/Llama-4-Scout-17B-16E-Instruct", **layout(tp=4, ep=8))


def llama4_maverick_sft_config() -> Config:
    return finetune("meta-llama/Llama-4-Maverick-17B-128E-Instruct", **layout(tp=4, pp=8, ep=32))


def llama4_maverick_lora_config() -> Config:
    return lora("meta-llama/Llama-4-Maverick-17B-128E-Instruct", **layout(tp=4, pp=4, ep=8))
