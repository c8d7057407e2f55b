"""Llama 4's layers, tower and weight tables."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from bridge.models.decoder import Decoder, Experts, Requirement
from bridge.models.hf_config import HfConfig
from bridge.models.tables import Names, Scope, decoder_table
from bridge.models.vision import Frame, Vision
from bridge.weights.table import Table

_NAMES = Names(mlp="feed_forward.", router="router", shared_expert="shared_expert.", experts="transposed")


class Llama4Vision(Vision):
    """A frame is one tile."""

    smallest_frame = (1, 1)

    def __init__(self, hf: HfConfig) -> None:
        super().__init__(hf)
        tower, self.token_ids = self.hf, (hf.outer("image_token_index"),)
        self.layers, self.width = tower["num_hidden_layers"], tower["hidden_size"]
        self.side, self.merge = tower["image_size"] // tower["patch_size"], round(1 / tower["pixel_shuffle_ratio"])
        self.row_shape = (tower["num_channels"], tower["image_size"], tower["image_size"])

    def tokens(self, frame: Frame) -> int:
        return (self.side // self.merge) ** 2

    def patches(self, frame: Frame) -> int:
        return self.side**2 + 1

    def hf_inputs(self, inputs: np.ndarray, visuals: Sequence[Any]) -> dict[str, Any]:
        return {"pixel_values": torch.cat([visual.pixels() for visual in visuals])} if visuals else {}


def describe_llama4_text(hf: HfConfig) -> Decoder:
    bias, size = hf["attention_bias"], hf["intermediate_size"]
    return Decoder(
        hf,
        qkv_bias=bias,
        projection_bias=bias,
        windows=tuple(
            hf["attention_chunk_size"] if kind == "chunked_attention" else None for kind in hf["layer_types"]
        ),
        windows_are_blocks=True,
        mlp_size_key="intermediate_size_mlp",
        experts=Experts(hf["num_local_experts"], size, hf["moe_layers"], shared_size=size),
    )


def describe_llama4(hf: HfConfig) -> Decoder:
    vision = Llama4Vision(hf)
    dropouts = [
        Requirement(f"vision_config.{key}", vision.hf[key], [0]) for key in ("attention_dropout", "projector_dropout")
    ]
    return dataclasses.replace(describe_llama4_text(hf), vision=vision, requirements=dropouts)


def llama4_text_table(decoder: Decoder) -> Table:
    return decoder_table(decoder, _NAMES, experts_transposed=True)


def llama4_table(decoder: Decoder) -> Table:
    vision: Any = decoder.vision
    root, hf, width = Scope(), vision.hf, vision.width
    tower, inner = root.inside("vision_model.", "vision_model."), hf["intermediate_size"]
    tower.linear("patch_embedding", {"patch_embedding.linear": width}, hf["num_channels"] * hf["patch_size"] ** 2)
    tower.tensor("class_embedding", "class_embedding", (width,))
    tower.tensor("positional_embedding", "positional_embedding_vlm", (vision.side**2 + 1, width))
    tower.norm("pre_layernorm", "layernorm_pre", width, bias=True)
    for number in range(vision.layers):
        layer = tower.inside("layers.", f"model.layers.{number}.", (number, vision.layers))
        layer.norm("self_attention.linear_qkv", "input_layernorm", width, bias=True)
        rows = {f"self_attn.{letter}_proj": width for letter in "qkv"}
        layer.linear("self_attention.linear_qkv", rows, width, bias=True, groups=hf["num_attention_heads"])
        layer.linear("self_attention.linear_proj", {"self_attn.o_proj": width}, width, bias=True)
        layer.norm("mlp.linear_fc1", "post_attention_layernorm", width, bias=True)
        layer.linear("mlp.linear_fc1", {"mlp.fc1": inner}, width, bias=True)
        layer.linear("mlp.linear_fc2", {"mlp.fc2": width}, inner, bias=True)
    tower.norm("post_layernorm", "layernorm_post", width, bias=True)
    middle, last = hf["projector_input_dim"], hf["projector_output_dim"]
    tower.linear("merger.linear_fc1", {"vision_adapter.mlp.fc1": middle}, inner)
    tower.linear("merger.linear_fc2", {"vision_adapter.mlp.fc2": last}, last)
    rows = {"multi_modal_projector.linear_1": decoder.hf["hidden_size"]}
    root.linear("vision_model.merger.linear_out", rows, hf["vision_output_dim"])
    names = dataclasses.replace(_NAMES, body="language_model.model.", head="language_model.lm_head.weight")
    return decoder_table(decoder, names, root, experts_transposed=True)
