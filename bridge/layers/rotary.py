"""Rotary position embedding."""

from dataclasses import dataclass

import torch

from bridge.layers.fusion import fused


@dataclass(eq=False)
class Rotary:
    frequencies: torch.Tensor  # fp32, one for each pair of channels
    scale: float = 1.0
    adjacent: bool = False  # pairs are neighbours, not half a head apart
    axes: torch.Tensor | None = None  # for positions with several axes, the one that each frequency follows

    def cos_sin(self, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        angles = (positions[:, None] if positions.ndim == 1 else positions[:, self.axes])[:, None] * self.frequencies
        return angles.cos() * self.scale, angles.sin() * self.scale


@fused
def rotate(
    query: torch.Tensor, key: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, adjacent: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Rotate the last channels of [tokens, heads, channels]. Their order changes alike in both, which no score sees."""
    if query.is_cpu:  # where fp32 would cost passes over memory, not registers
        cos, sin = cos.to(query.dtype), sin.to(query.dtype)

    def rotated(heads: torch.Tensor) -> torch.Tensor:
        still = heads.shape[-1] - 2 * cos.shape[-1]
        *kept, turning = heads.split([still, heads.shape[-1] - still], dim=-1) if still else [heads]
        first, second = turning.unflatten(-1, (-1, 2)).unbind(-1) if adjacent else turning.chunk(2, dim=-1)
        turned = [first * cos - second * sin, second * cos + first * sin]
        return torch.cat([*kept, *(half.to(heads.dtype) for half in turned)], dim=-1)

    return rotated(query), rotated(key)
