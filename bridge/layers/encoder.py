"""The parts of a vision tower. It is whole on each rank, and ranks share out the images, not the weights."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from megatron.core.transformer.module import MegatronModule
from megatron.core.utils import make_sharded_tensor_for_checkpoint
from torch.utils.checkpoint import checkpoint

from bridge.layers.attention_kernels import Segments, attend
from bridge.layers.linear import ReplicatedLinear, replicated_parameter
from bridge.layers.rotary import Rotary, rotate


def _normalise(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, eps: float) -> torch.Tensor:
    """LayerNorm if it has a bias, and RMSNorm if not."""
    if bias is None:
        return torch.rms_norm(inputs, weight.shape, weight, eps)
    return torch.layer_norm(inputs, weight.shape, weight, bias, eps)


class Norm(torch.nn.Module):
    def __init__(self, config: Any, width: int, eps: float, is_rms: bool = False) -> None:
        super().__init__()
        self.eps, self.weight = eps, replicated_parameter(config, width)
        self.bias = None if is_rms else replicated_parameter(config, width)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return _normalise(inputs, self.weight, self.bias, self.eps)


class _NormedLinear(ReplicatedLinear):
    def __init__(self, config: Any, rows: int, columns: int, eps: float, is_rms: bool) -> None:
        super().__init__(config, rows, columns, bias=True)
        norm = Norm(config, columns, eps, is_rms)
        self.eps, self.layer_norm_weight, self.layer_norm_bias = eps, norm.weight, norm.bias

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return super().forward(_normalise(inputs, self.layer_norm_weight, self.layer_norm_bias, self.eps))


class EncoderLayer(torch.nn.Module):
    """Pre-norm, with attention within each frame. A gated one has RMSNorm, and an activation that halves its input."""

    def __init__(
        self,
        config: Any,
        sizes: tuple[int, int, int],  # the width, the heads and the MLP's width
        eps: float,
        activation: Callable[[torch.Tensor], torch.Tensor],
        is_gated: bool = False,
    ) -> None:
        super().__init__()
        width, self.heads, inner = sizes
        self.config, self.activation = config, activation
        normed = functools.partial(_NormedLinear, config, columns=width, eps=eps, is_rms=is_gated)
        self.self_attention = torch.nn.ModuleDict(
            {"linear_qkv": normed(3 * width), "linear_proj": ReplicatedLinear(config, width, width, bias=True)}
        )
        self.mlp = torch.nn.ModuleDict(
            {
                "linear_fc1": normed(inner * (1 + is_gated)),
                "linear_fc2": ReplicatedLinear(config, width, inner, bias=True),
            }
        )

    def forward(self, hidden: torch.Tensor, rotation: Sequence[Any], segments: Segments) -> torch.Tensor:
        if self.config.recompute_granularity == "full" and torch.is_grad_enabled():
            return checkpoint(self._forward, hidden, rotation, segments, use_reentrant=False, preserve_rng_state=False)
        return self._forward(hidden, rotation, segments)

    def _forward(self, hidden: torch.Tensor, rotation: Sequence[Any], segments: Segments) -> torch.Tensor:
        query, key, value = self.self_attention["linear_qkv"](hidden).unflatten(1, (self.heads, 3, -1)).unbind(2)
        attended = attend(*rotate(query, key, *rotation), value, segments, query.shape[-1] ** -0.5, None)
        hidden = hidden + self.self_attention["linear_proj"](attended.flatten(1))
        return hidden + self.mlp["linear_fc2"](self.activation(self.mlp["linear_fc1"](hidden)))


def axial_rotation(positions: torch.Tensor, head_size: int, base: float, adjacent: bool) -> tuple[Any, ...]:
    """Half of the pairs follow each of the two axes of `positions`."""
    steps = torch.arange(0, head_size // 2, 2, device=positions.device)
    axes = torch.arange(2, device=positions.device).repeat_interleave(len(steps))
    return *Rotary((1 / base ** (steps / (head_size // 2))).repeat(2), axes=axes).cos_sin(positions), adjacent


def within(lengths: Sequence[int]) -> Segments:
    return Segments(list(lengths), list(lengths), causal=False)


class Tower(MegatronModule):
    """Maps the pixels of some frames, each of (height, width) patches, to one row of features for each token."""

    projection: tuple[str, ...]  # the prefixes of the parameters that lead into the language model

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> dict[str, Any]:
        """The members of a list are stacked under one key."""
        state = {}
        for name, parameter in self.named_parameters():
            key, offsets = name, []
            if member := re.fullmatch(r"(.*)\.(\d+)(\..*)", name):
                key, offsets = member[1] + member[3], [(0, int(member[2]), len(self.get_submodule(member[1])))]
            state[prefix + name] = make_sharded_tensor_for_checkpoint(parameter, prefix + key, prepend_offsets=offsets)
        return state
