"""Qwen-VL's towers, M-RoPE positions and weight tables."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from bridge.models.decoder import Decoder, Requirement
from bridge.models.hf_config import HfConfig
from bridge.models.qwen import describe_qwen2, describe_qwen3, describe_qwen3_moe
from bridge.models.tables import Names, Scope, decoder_table
from bridge.models.vision import Frame, Vision
from bridge.weights.table import Part, Table


class Qwen3Vision(Vision):
    has_axes = True

    def __init__(self, hf: HfConfig) -> None:
        super().__init__(hf)
        tower, self.token_ids = self.hf, (hf.outer("image_token_id"), hf.outer("video_token_id"))
        self.layers, self.width, self.merge = tower["depth"], tower["hidden_size"], tower["spatial_merge_size"]
        self.patch_shape = (tower["in_channels"], tower["temporal_patch_size"], *(tower["patch_size"],) * 2)
        self.smallest_frame, self.row_shape = (self.merge, self.merge), (int(np.prod(self.patch_shape)),)
        self.extra_levels = len(tower["deepstack_visual_indexes"]) if self.separates_frames else 0

    def tokens(self, frame: Frame) -> int:
        return self.patches(frame) // self.merge**2

    def patches(self, frame: Frame) -> int:
        return frame[0] * frame[1]

    def positions(self, inputs: np.ndarray, visuals: Sequence[Any]) -> np.ndarray:
        """Time, height and width. Text goes on from the largest position before it, on all three."""
        positions = np.arange(len(inputs))[:, None].repeat(3, axis=1)
        places = np.flatnonzero(np.isin(inputs, self.token_ids))
        for visual in visuals:
            frames, height, width = visual.grid
            runs, frames = (frames, 1) if self.separates_frames else (1, frames)
            grid = np.indices((frames, height // self.merge, width // self.merge)).reshape(3, -1).T
            if not self.separates_frames and visual.is_video:  # in fp32, to round down as `transformers` does
                interval = np.float32(visual.seconds_per_frame) * np.float32(self.hf["tokens_per_second"])
                grid[:, 0] = grid[:, 0].astype(np.float32) * interval
            for _ in range(runs):
                run, places = places[: len(grid)], places[len(grid) :]
                positions[run] = positions[run[0]] + grid
                positions[run[-1] + 1 :] += grid.max() + 1 - len(grid)
        return positions

    def hf_inputs(self, inputs: np.ndarray, visuals: Sequence[Any]) -> dict[str, Any]:
        kinds = (inputs == self.token_ids[0]) + 2 * (inputs == self.token_ids[1])
        arguments = {"mm_token_type_ids": torch.from_numpy(kinds)[None]}
        for kind, pixels in (("image", "pixel_values"), ("video", "pixel_values_videos")):
            if chosen := [visual for visual in visuals if visual.is_video == (kind == "video")]:
                arguments[pixels] = torch.cat([visual.pixels() for visual in chosen])
                arguments[f"{kind}_grid_thw"] = torch.tensor([visual.grid for visual in chosen])
                if kind == "video" and not self.separates_frames:
                    arguments["second_per_grid_ts"] = torch.tensor([visual.seconds_per_frame for visual in chosen])
        return arguments


class Qwen25Vision(Qwen3Vision):
    separates_frames = False

    def attended_pairs(self, frame: Frame) -> float:
        patches, full = self.patches(frame), len(self.hf["fullatt_block_indexes"])
        window = min(patches, (self.hf["window_size"] // self.hf["patch_size"]) ** 2)
        return patches * (full * patches + (self.layers - full) * window)


def _with_tower(decoder: Decoder, vision: Vision, activation: str, *others: Requirement) -> Decoder:
    requirement = Requirement("vision_config.hidden_act", vision.hf["hidden_act"], [activation])
    return dataclasses.replace(decoder, vision=vision, requirements=[requirement, *others])


def describe_qwen3_vl(hf: HfConfig) -> Decoder:
    return _with_tower(describe_qwen3(hf), Qwen3Vision(hf), "gelu_pytorch_tanh")


def describe_qwen3_vl_moe(hf: HfConfig) -> Decoder:
    # `transformers` ignores the key in this family.
    normalises = Requirement("text_config.norm_topk_prob", hf["norm_topk_prob"] is not False, [True])
    return _with_tower(describe_qwen3_moe(hf), Qwen3Vision(hf), "gelu_pytorch_tanh", normalises)


def describe_qwen25_vl(hf: HfConfig) -> Decoder:
    return _with_tower(describe_qwen2(hf), Qwen25Vision(hf), "silu")


def _tower(vision: Any, prefix: str) -> Scope:
    root, hf, width, is_new = Scope(), vision.hf, vision.width, vision.separates_frames
    tower, merged, inner = root.inside("vision_model.", prefix), width * vision.merge**2, hf["intermediate_size"]
    tower.tensor("patch_embed.proj.weight", "patch_embed.proj.weight", (width, *vision.patch_shape))
    if is_new:
        tower.tensor("patch_embed.proj.bias", "patch_embed.proj.bias", (width,))
        tower.tensor("pos_embed.weight", "pos_embed.weight", (hf["num_position_embeddings"], width))
    qkv = [Part("attn.qkv", (3 * width, width), range(third * width, (third + 1) * width)) for third in range(3)]
    for number in range(vision.layers):
        layer = tower.inside("decoder.layers.", f"blocks.{number}.", (number, vision.layers))
        layer.norm("self_attention.linear_qkv", "norm1", width, bias=is_new)
        layer.module("self_attention.linear_qkv", qkv, bias=True, groups=hf["num_heads"])
        layer.linear("self_attention.linear_proj", {"attn.proj": width}, width, bias=True)
        layer.norm("mlp.linear_fc1", "norm2", width, bias=is_new)
        if is_new:
            layer.linear("mlp.linear_fc1", {"mlp.linear_fc1": inner}, width, bias=True)
            layer.linear("mlp.linear_fc2", {"mlp.linear_fc2": width}, inner, bias=True)
        else:
            layer.inside("mlp.", "mlp.").swiglu(width, inner, bias=True)
    levels = vision.extra_levels
    mergers = [
        tower.inside("decoder.deepstack_merger_list.", f"deepstack_merger_list.{i}.", (i, levels))
        for i in range(levels)
    ]
    norm, first, second = ("norm", "linear_fc1", "linear_fc2") if is_new else ("ln_q", "mlp.0", "mlp.2")
    for merger in [*mergers, tower.inside("merger.", "merger.")]:
        merger.norm("patch_norm", norm, merged if merger.stack else width, bias=is_new)
        merger.linear("linear_fc1", {first: merged}, merged, bias=True)
        merger.linear("linear_fc2", {second: hf["out_hidden_size"]}, merged, bias=True)
    return root


def qwen_vl_table(decoder: Decoder, experts: str = "transposed") -> Table:
    names = Names("model.language_model.", experts=experts)
    return decoder_table(decoder, names, _tower(decoder.vision, "model.visual."))


def flat_qwen_vl_table(decoder: Decoder) -> Table:
    """Qwen2.5-VL's names as published."""
    return decoder_table(decoder, Names(body_in_memory="model.language_model."), _tower(decoder.vision, "visual."))
