"""Wan's attention over the video, dense or sparse, and its attention to the text."""

import functools
import math
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch.nn.functional import pad, scaled_dot_product_attention

from bridge.layers.attention_kernels import Segments, attend
from bridge.layers.fusion import rms_norm
from bridge.layers.head_exchange import attend_by_heads
from bridge.layers.linear import ColumnLinear, RowLinear
from bridge.layers.rotary import Rotary, rotate
from bridge.layers.sparse_attention import sparse_attention
from bridge.layers.video_row import Grid, VideoRow
from bridge.runtime.device import current_device


class _HeadsNorm(torch.nn.Module):
    """An RMS norm over all heads, and so over the TP ranks that hold them."""

    def __init__(self, config: Any, group: Any) -> None:
        super().__init__()
        self.width, self.eps, self.group = config.hidden_size, config.layernorm_epsilon, group
        values = torch.empty(self.width // group.size(), device=current_device(), dtype=config.params_dtype)
        self.weight = torch.nn.Parameter(values)
        tensor_parallel.set_tensor_model_parallel_attributes(self.weight, True, 0, 1)

    def forward(self, heads: torch.Tensor) -> torch.Tensor:
        if self.group.size() == 1:
            return rms_norm(heads.flatten(1), self.weight, self.eps).view_as(heads)
        squares = torch.linalg.vector_norm(heads, dim=(1, 2), keepdim=True, dtype=torch.float32).square()
        # Every rank's heads depend on the total, so its gradient is a sum too.
        total = tensor_parallel.reduce_from_tensor_model_parallel_region(squares, group=self.group)
        total = tensor_parallel.copy_to_tensor_model_parallel_region(total, group=self.group)
        return (heads * (total / self.width + self.eps).rsqrt()).to(heads.dtype) * self.weight.view(heads.shape[1:])

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> dict[str, Any]:
        return make_sharded_tensors_for_checkpoint({"weight": self.weight}, prefix, {"weight": 0}, sharded_offsets)


class _Attention(MegatronModule):
    def __init__(self, config: Any, groups: Any, linears: dict[str, int]) -> None:
        """`linears` has the width of each projection of its inputs, in multiples of the model's."""
        super().__init__(config)
        self.cp_group, self.size, width = groups.cp, config.kv_channels, config.hidden_size
        common = {"config": config, "init_method": None, "bias": True, "skip_bias_add": False, "tp_group": groups.tp}
        for name, multiple in linears.items():
            self.add_module(name, ColumnLinear(width, multiple * width, **common))
        self.q_norm, self.k_norm = _HeadsNorm(config, groups.tp), _HeadsNorm(config, groups.tp)
        self.linear_proj = RowLinear(width, width, input_is_parallel=True, **common)

    def _heads(self, linear: Any, hidden: torch.Tensor, parts: int) -> tuple[torch.Tensor, ...]:
        return linear(hidden)[0][:, 0].unflatten(1, (-1, parts, self.size)).unbind(2)

    def _project(self, heads: torch.Tensor) -> torch.Tensor:
        return self.linear_proj(heads.flatten(1)[:, None])[0]


class SelfAttention(_Attention):
    def __init__(self, config: Any, groups: Any, rotary: Rotary, has_gate: bool) -> None:
        super().__init__(config, groups, {"linear_qkv": 3} | ({"linear_gate": 1} if has_gate else {}))
        self.rotary, self.has_gate = rotary, has_gate

    def forward(self, hidden: torch.Tensor, row: VideoRow, sparsity: float | None) -> torch.Tensor:
        query, key, value = self._heads(self.linear_qkv, hidden, 3)
        parts = [*rotate(self.q_norm(query), self.k_norm(key), *row.rotation(self.rotary), True), value]
        if self.has_gate:
            parts += self._heads(self.linear_gate, hidden, 1)
        if self.cp_group.size() == 1:
            return self._project(self._attend(row, sparsity, *parts))

        def attend_whole(joined: torch.Tensor) -> torch.Tensor:
            return self._attend(row, sparsity, *joined.split(self.size, dim=2))

        return self._project(attend_by_heads(attend_whole, torch.cat(parts, dim=2), self.size, self.cp_group))

    def _attend(self, row: VideoRow, sparsity: float | None, *parts: torch.Tensor) -> torch.Tensor:
        if sparsity is None:
            lengths = row.lengths + [row.padding] * (row.padding > 0)
            return attend(parts[0], parts[1], parts[2], Segments(lengths, lengths, False), self.size**-0.5, None)
        videos = zip(*(part.split([*row.lengths, row.padding]) for part in parts), strict=True)
        outputs = [_sparse(grid, sparsity, *video) for grid, video in zip(row.grids, videos, strict=False)]
        return pad(joined(outputs), (0, 0, 0, 0, 0, row.padding)) if row.padding else joined(outputs)


def _sparse(grid: Grid, sparsity: float, *parts: torch.Tensor) -> torch.Tensor:
    query, key, value, *gate = parts
    return sparse_attention(query, key, value, gate[0] if gate else None, grid, sparsity)


def joined(parts: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0]


class CrossAttention(_Attention):
    def __init__(self, config: Any, groups: Any) -> None:
        super().__init__(config, groups, {"linear_q": 1, "linear_kv": 2})

    def forward(self, hidden: torch.Tensor, text: torch.Tensor, row: VideoRow) -> torch.Tensor:
        (query,), (key, value) = self._heads(self.linear_q, hidden, 1), self._heads(self.linear_kv, text, 2)
        captions = (part[: sum(row.text_rows)].split(row.text_rows) for part in (self.k_norm(key), value))
        videos = zip(self.q_norm(query).split(row.attended_runs), *captions, strict=True)
        attend_one = functools.partial(_attend_to_caption, length=row.text_length)
        return self._project(joined([attend_one(*video) for video in videos if len(video[0])]))


def _attend_to_caption(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, length: int) -> torch.Tensor:
    """The last key stands for all that pad the caption to `length`."""
    copies = length - len(key)
    if query.is_cuda:  # whose fast kernels take no bias
        key, value = (torch.cat([part, part[-1:].expand(copies, -1, -1)]) for part in (key, value))
        return attend(query, key, value, Segments([len(query)], [length], False), query.shape[-1] ** -0.5, None)
    bias = torch.zeros(1, len(key))
    bias[0, -1] = math.log1p(copies)
    inputs = [part.transpose(0, 1)[None] for part in (query, key, value)]
    return scaled_dot_product_attention(inputs[0], inputs[1], inputs[2], bias)[0].transpose(0, 1)
