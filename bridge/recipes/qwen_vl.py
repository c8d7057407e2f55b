"""Qwen3-VL and Qwen2.5-VL, laid out for GPUs of 80 GB."""

from bridge.recipes.generic import finetune, layout, lora
from bridge.training.config import Config


def qwen3_vl_2b_sft_config() -> Config:
    return finetune("Qwen/Qwen3-VL-2B-Instruct")


def qwen3_vl_2b_lora_config() -> Config:
    return lora("Qwen/Qwen3-VL-2B-Instruct")


def qwen3_vl_8b_sft_config() -> Config:
    return finetune("Qwen/Qwen3-VL-8B-Instruct", **layout(tp=4))


def qwen3_vl_8b_lora_config() -> Config:
    return lora("Qwen/Qwen3-VL-8B-Instruct")


def qwen3_vl_32b_sft_config() -> Config:
    return finetune("Qwen/Qwen3-VL-32B-Instruct", **layout(tp=8, pp=2))


def qwen3_vl_32b_lora_config() -> Config:
    return lora("Qwen/Qwen3-VL-32B-Instruct", **layout(tp=4))


def qwen3_vl_30b_a3b_sft_config() -> Config:
    return finetune("Qwen/Qwen3-VL-30B-A3B-Instruct", **layout(tp=2, pp=2, ep=8))


def qwen3_vl_30b_a3b_lora_config() -> Config:
    return lora("Qwen/Qwen3-VL-30B-A3B-Instruct", **layout(tp=2, ep=4))


def qwen25_vl_7b_sft_config() -> Config:
    return finetune("Qwen/Qwen2.5-VL-7B-Instruct", **layout(tp=4))


def qwen25_vl_7b_lora_config() -> Config:
    return lora("Qwen/Qwen2.5-VL-7B-Instruct")
