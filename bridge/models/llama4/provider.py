"""Llama 4's attention and routing, and its vision tower."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import gelu

from bridge.layers.attention import AttentionKind
from bridge.layers.encoder import EncoderLayer, Norm, Tower, axial_rotation, within
from bridge.layers.linear import ReplicatedLinear, replicated_parameter
from bridge.layers.rotary import Rotary
from bridge.layers.router import Routing
from bridge.models.multimodal import MultimodalProvider
from bridge.models.vision import Frame

_EPS = 1e-5  # `transformers` does not take this one from the config


class Llama4Tower(Tower):
    projection = ("merger.",)

    def __init__(self, config: Any, vision: Any) -> None:
        super().__init__(config)
        self.vision, hf, width = vision, vision.hf, vision.width
        self.patch_embedding = ReplicatedLinear(config, width, hf["num_channels"] * hf["patch_size"] ** 2)
        self.class_embedding = replicated_parameter(config, width)
        self.positional_embedding = replicated_parameter(config, vision.side**2 + 1, width)
        self.pre_layernorm = Norm(config, width, _EPS)
        sizes = (width, hf["num_attention_heads"], hf["intermediate_size"])
        self.layers = torch.nn.ModuleList(EncoderLayer(config, sizes, _EPS, gelu) for _ in range(vision.layers))
        self.post_layernorm = Norm(config, width, _EPS)
        self.merger = torch.nn.ModuleDict(
            {
                "linear_fc1": ReplicatedLinear(config, hf["projector_input_dim"], hf["intermediate_size"]),
                "linear_fc2": ReplicatedLinear(config, hf["projector_output_dim"], hf["projector_output_dim"]),
                "linear_out": ReplicatedLinear(config, config.hidden_size, hf["vision_output_dim"]),
            }
        )
        self.base = hf["rope_parameters"]["rope_theta"]

    def forward(self, pixels: torch.Tensor, frames: Sequence[Frame]) -> torch.Tensor:
        hf, side, merge, tiles = self.vision.hf, self.vision.side, self.vision.merge, len(pixels)
        hidden = self.patch_embedding(torch.nn.functional.unfold(pixels, hf["patch_size"], stride=hf["patch_size"]).mT)
        hidden = torch.cat([hidden, self.class_embedding.expand(tiles, 1, -1)], dim=1) + self.positional_embedding
        hidden = self.pre_layernorm(hidden).flatten(0, 1)
        # Columns and rows count from 1, and the class token, which comes last, is not rotated.
        patch = torch.arange(side**2 + 1, device=pixels.device)
        places = (torch.stack([patch % side, patch // side], dim=1) + 1) * (patch < side**2)[:, None]
        head_size = self.vision.width // hf["num_attention_heads"]
        rotation = axial_rotation(places.repeat(tiles, 1), head_size, self.base, adjacent=True)
        segments = within([len(patch)] * tiles)
        for layer in self.layers:
            hidden = layer(hidden, rotation, segments)
        grid = self.post_layernorm(hidden).unflatten(0, (tiles, -1))[:, :-1]
        squares = grid.reshape(tiles, side // merge, merge, side // merge, -1).transpose(2, 3).flatten(3).flatten(0, 2)
        return self.merger["linear_out"](gelu(self.merger["linear_fc2"](gelu(self.merger["linear_fc1"](squares)))))


class Llama4Provider(MultimodalProvider):
    __slots__ = ()
    weighs_expert_inputs = True

    def tower(self, config: Any) -> Tower:
        return Llama4Tower(config, self.source.decoder.vision)

    def rotary(self) -> Rotary:
        return dataclasses.replace(super().rotary(), adjacent=True)

    def routing(self) -> Routing:
        return Routing(self.source.config["num_experts_per_tok"], is_sigmoid=True)

    def attention_kind(self, layer: int, rotary: Rotary) -> AttentionKind:
        hf, kind = self.source.config, super().attention_kind(layer, rotary)
        if hf.parsed_text.no_rope_layers[layer]:  # 1 means that RoPE is used; Scout's file has an empty list
            return dataclasses.replace(kind, unit_norm_eps=hf["rms_norm_eps"] if hf["use_qk_norm"] else None)
        step, growth = hf["floor_scale"], hf["attn_scale"]

        def temperature(positions: torch.Tensor) -> torch.Tensor:
            return ((positions + 1) // step).log1p() * growth + 1

        return dataclasses.replace(
            kind, rotary=None, temperature=temperature if hf["attn_temperature_tuning"] else None
        )
