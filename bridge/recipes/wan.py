"""Wan2.1 text-to-video, laid out for GPUs of 80 GB and 81 frames of 480 x 832."""

from bridge.recipes.generic import finetune, layout, lora, pretrain
from bridge.training.config import Config

_SMALL, _LARGE = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers", "Wan-AI/Wan2.1-T2V-14B-Diffusers"


def wan21_1_3b_pretrain_config() -> Config:
    return pretrain(_SMALL, **layout(cp=2))


def wan21_1_3b_sft_config() -> Config:
    return finetune(_SMALL, recompute_granularity="full")


def wan21_1_3b_lora_config() -> Config:
    return lora(_SMALL, recompute_granularity="full")


def wan21_14b_pretrain_config() -> Config:
    return pretrain(_LARGE, recompute_granularity="full", **layout(tp=4, cp=2))


def wan21_14b_sft_config() -> Config:
    return finetune(_LARGE, recompute_granularity="full", **layout(tp=4, cp=2))


def wan21_14b_lora_config() -> Config:
    return lora(_LARGE, recompute_granularity="full")
