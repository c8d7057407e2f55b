"""Qwen-VL's vision towers, and its M-RoPE."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.functional import gelu

from bridge.layers.encoder import EncoderLayer, Norm, Tower, axial_rotation, within
from bridge.layers.fusion import swiglu
from bridge.layers.linear import ReplicatedLinear, replicated_parameter
from bridge.layers.rotary import Rotary
from bridge.models.multimodal import MultimodalProvider
from bridge.models.vision import Frame
from bridge.runtime.device import upload

_EPS = 1e-6


class _Merger(torch.nn.Module):
    """From each square of patches to one token."""

    def __init__(self, config: Any, vision: Any, norm_width: int) -> None:
        super().__init__()
        merged = vision.width * vision.merge**2
        self.patch_norm = Norm(config, norm_width, _EPS, is_rms=not vision.separates_frames)
        self.linear_fc1 = ReplicatedLinear(config, merged, merged, bias=True)
        self.linear_fc2 = ReplicatedLinear(config, vision.hf["out_hidden_size"], merged, bias=True)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        normed = self.patch_norm(hidden.view(-1, len(self.patch_norm.weight)))
        return self.linear_fc2(gelu(self.linear_fc1(normed.view(-1, len(self.linear_fc1.weight)))))


class _PositionGrid(torch.nn.Module):
    """A learnt square of embeddings, stretched bilinearly over each frame."""

    def __init__(self, config: Any, count: int, width: int) -> None:
        super().__init__()
        self.weight, self.side = replicated_parameter(config, count, width), math.isqrt(count)

    def forward(self, places: torch.Tensor, sizes: torch.Tensor) -> torch.Tensor:
        exact = places * (self.side - 1) / (sizes - 1).clamp(min=1)
        corners = exact.floor()[:, None] + upload(torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1]]))
        weights = (1 - (exact[:, None] - corners).abs()).prod(2)
        rows, columns = corners.long().clamp(max=self.side - 1).unbind(2)
        mixed = torch.nn.functional.embedding_bag(
            rows * self.side + columns, self.weight.float(), per_sample_weights=weights, mode="sum"
        )
        return mixed.to(self.weight.dtype)


class QwenTower(Tower):
    projection = ("merger.", "decoder.deepstack_merger_list.")

    def __init__(self, config: Any, vision: Any) -> None:
        super().__init__(config)
        self.vision, hf, width, self.is_new = vision, vision.hf, vision.width, vision.separates_frames
        embedding = ReplicatedLinear(config, width, *vision.patch_shape, bias=self.is_new)
        self.patch_embed = torch.nn.ModuleDict({"proj": embedding})
        if self.is_new:
            self.pos_embed = _PositionGrid(config, hf["num_position_embeddings"], width)
        sizes = (width, hf["num_heads"], hf["intermediate_size"])
        activation = functools.partial(gelu, approximate="tanh") if self.is_new else swiglu
        layers = [EncoderLayer(config, sizes, _EPS, activation, not self.is_new) for _ in range(vision.layers)]
        mergers = [_Merger(config, vision, width * vision.merge**2) for _ in range(vision.extra_levels)]
        self.decoder = torch.nn.ModuleDict(
            {"layers": torch.nn.ModuleList(layers), "deepstack_merger_list": torch.nn.ModuleList(mergers)}
        )
        self.merger = _Merger(config, vision, width)
        self.base = (hf["rope_parameters"] or {}).get("rope_theta", 10000.0)
        self.tapped = hf["deepstack_visual_indexes"] if self.is_new else []
        self.unwindowed = range(vision.layers) if self.is_new else hf["fullatt_block_indexes"]

    def _places(self, frame: Frame) -> np.ndarray:
        """Each patch's row and column. The patches of one token follow each other."""
        merge = self.vision.merge
        grid = np.indices(frame).reshape(2, frame[0] // merge, merge, frame[1] // merge, merge)
        return grid.transpose(1, 3, 2, 4, 0).reshape(-1, 2)

    def forward(self, pixels: torch.Tensor, frames: Sequence[Frame]) -> torch.Tensor:
        vision, hf = self.vision, self.vision.hf
        lengths = [vision.patches(frame) for frame in frames]
        places = np.concatenate([self._places(frame) for frame in frames])
        whole = windowed = within(lengths)
        if not self.is_new:  # its patches are sorted by window, and its tokens sorted back at the end
            side = hf["window_size"] // hf["patch_size"] // vision.merge * vision.merge
            windows = np.arange(len(frames)).repeat(lengths) << 40 | places[:, 0] // side << 20 | places[:, 1] // side
            order = windows.argsort(kind="stable")
            windowed = within(np.unique(windows, return_counts=True)[1].tolist())
            pixels, places = pixels[upload(torch.from_numpy(order))], places[order]
        positions = upload(torch.from_numpy(places))
        hidden = self.patch_embed["proj"](pixels)
        if self.is_new:
            hidden = hidden + self.pos_embed(positions, upload(torch.from_numpy(np.repeat(frames, lengths, axis=0))))
        rotation = axial_rotation(positions, vision.width // hf["num_heads"], self.base, adjacent=False)
        levels, mergers = [], list(self.decoder["deepstack_merger_list"].children())
        for number, layer in enumerate(self.decoder["layers"].children()):
            hidden = layer(hidden, rotation, whole if number in self.unwindowed else windowed)
            if number in self.tapped:
                levels.append(mergers[self.tapped.index(number)](hidden))
        features = torch.cat([self.merger(hidden), *levels], dim=1)
        return features if self.is_new else features[upload(torch.from_numpy(order[:: vision.merge**2].argsort()))]


class QwenVLProvider(MultimodalProvider):
    __slots__ = ()

    def tower(self, config: Any) -> Tower:
        return QwenTower(config, self.source.decoder.vision)

    def rotary(self) -> Rotary:
        """Qwen3-VL deals its frequencies out to time, height and width in turns, and Qwen2.5-VL in three runs."""
        rotary, vision = super().rotary(), self.source.decoder.vision
        interleaves = vision is not None and vision.separates_frames
        sections = self.source.config.rope.get("mrope_section", [24, 20, 20] if interleaves else [16, 24, 24])
        axes = torch.zeros(len(rotary.frequencies), dtype=torch.int64)
        for axis in (1, 2):
            axes[slice(axis, 3 * sections[axis], 3) if interleaves else slice(sum(sections[:axis]), None)] = axis
        return dataclasses.replace(rotary, axes=upload(axes))
