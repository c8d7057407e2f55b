"""Llama 2 and 3, and Mistral, which adds a sliding window."""

from bridge.models.decoder import Decoder
from bridge.models.hf_config import HfConfig


def describe_llama(hf: HfConfig) -> Decoder:
    return Decoder(hf, qkv_bias=hf["attention_bias"], projection_bias=hf["attention_bias"], mlp_bias=hf["mlp_bias"])


def describe_mistral(hf: HfConfig) -> Decoder:
    return Decoder(hf, windows=(hf["sliding_window"],) * hf["num_hidden_layers"])
