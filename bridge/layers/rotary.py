"""Rotary position embedding."""

from dataclasses import dataclass

import torch

from bridge.layers.fusion import fused


@dataclass(eq=False)
class Rotary:
    frequencies: torch.Tensor  # fp32, one for each pair of channels
    scale: float = 1.0

    def cos_sin(self, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        angles = positions[:, None, None] * self.frequencies
        return angles.cos() * self.scale, angles.sin() * self.scale


@fused
def rotate(
    query: torch.Tensor, key: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Rotate channel i with channel i + half, in tensors of [tokens, heads, channels]."""
    if query.is_cpu:  # where fp32 would cost passes over memory, not registers
        cos, sin = cos.to(query.dtype), sin.to(query.dtype)

    def rotated(heads: torch.Tensor) -> torch.Tensor:
        first, second = heads.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(heads.dtype)

    return rotated(query), rotated(key)
