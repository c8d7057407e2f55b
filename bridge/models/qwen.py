"""Qwen2, Qwen2.5 and Qwen3."""

from bridge.models.decoder import Decoder
from bridge.models.hf_config import HfConfig


def _windows(hf: HfConfig) -> tuple[int | None, ...]:
    if not hf["use_sliding_window"]:
        return ()
    return tuple(hf["sliding_window"] if kind == "sliding_attention" else None for kind in hf["layer_types"])


def describe_qwen2(hf: HfConfig) -> Decoder:
    return Decoder(hf, qkv_bias=True, windows=_windows(hf))


def describe_qwen3(hf: HfConfig) -> Decoder:
    bias = hf["attention_bias"]
    return Decoder(hf, qkv_bias=bias, projection_bias=bias, qk_norm=True, windows=_windows(hf))
