"""Attention over packed segments, on each device's fused kernel. No score matrix or mask is built.

Tensors are [tokens, heads, channels], and keys may have fewer heads than queries.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad, scaled_dot_product_attention

from bridge.layers import attention_cpu
from bridge.layers.self_check import check_on_gpu
from bridge.runtime.device import upload

aten = torch.ops.aten


@dataclass
class Segments:
    """Consecutive runs of queries, each with its own run of keys. If causal, the last query sits at the last key."""

    query_lengths: list[int]
    key_lengths: list[int]
    causal: bool = True

    @functools.cached_property
    def is_regular(self) -> bool:
        """Of one round length. cuDNN's kernel is the faster one on Hopper, but is built anew for each shape."""
        lengths = {*self.query_lengths, *self.key_lengths}
        return len(lengths) == 1 and lengths.pop() % 256 == 0

    @functools.cached_property
    def varlen_arguments(self) -> tuple[torch.Tensor, torch.Tensor, int, int]:
        bounds = [[0, *itertools.accumulate(lengths)] for lengths in (self.query_lengths, self.key_lengths)]
        query_bounds, key_bounds = upload(torch.tensor(bounds, dtype=torch.int32))
        return query_bounds, key_bounds, max(self.query_lengths), max(self.key_lengths)


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, segments: Segments, scale: float, window: int | None
) -> torch.Tensor:
    """`window` is the number of keys that a query sees, its own included."""
    if query.is_cuda:
        _check_gpu_kernel(query.dtype, query.shape[-1], segments.causal, window is not None, segments.is_regular)
    return _attend(query, key, value, segments, scale, window)


def _attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, segments: Segments, scale: float, window: int | None
) -> torch.Tensor:
    kept, (query, key, value) = value.shape[-1], fitted(query, key, value)
    if _is_half_on_gpu(query) and segments.is_regular and window is None:
        q, k, v = (x.unflatten(0, (len(segments.key_lengths), -1)).transpose(1, 2) for x in (query, key, value))
        output = scaled_dot_product_attention(q, k, v, is_causal=segments.causal, scale=scale, enable_gqa=True)
        output = output.transpose(1, 2).flatten(0, 1)
    elif _is_half_on_gpu(query):
        limits = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
        output = aten._flash_attention_forward(
            query, key, value, *segments.varlen_arguments, 0.0, segments.causal, False, scale=scale, **limits
        )[0]
    else:
        output = _BlockAttention.apply(query, key, value, segments, scale, window)
    return output if kept == output.shape[-1] else output[..., :kept]


def _is_half_on_gpu(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and tensor.dtype != torch.float32


def fitted(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> list[torch.Tensor]:
    """Every kernel wants one size for all three, and those of a GPU a multiple of 8."""
    channels = max(query.shape[-1], value.shape[-1])
    channels += -channels % 8 if query.is_cuda else 0
    if query.is_cuda and query.dtype == torch.float32:  # that kernel knows no grouped heads
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    return [x if x.shape[-1] == channels else pad(x, (0, channels - x.shape[-1])) for x in (query, key, value)]


@functools.cache
def _check_gpu_kernel(dtype: torch.dtype, channels: int, causal: bool, windowed: bool, regular: bool) -> None:
    queries, keys = ([256, 256], [256, 256]) if regular else ([150, 1, 70], [150, 9, 200])
    segments, window = Segments(queries, keys, causal), 40 if windowed else None

    def kernel(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        return _attend(query, key, value, segments, channels**-0.5, window)

    check_on_gpu("attention", kernel, [(sum(queries), 4, channels), *[(sum(keys), 2, channels)] * 2], dtype)


class _Block(NamedTuple):
    """One call of a kernel whose only mask is causal from the top left."""

    queries: slice
    keys: slice
    causal: bool
    merges: bool = True  # other blocks came before it for these queries
    flipped: bool = False  # back to front, which turns the window's far edge into a causal one

    def enter(self, tensor: torch.Tensor, rows: slice) -> torch.Tensor:
        return (tensor[rows].flip(0) if self.flipped else tensor[rows]).transpose(0, 1)[None]

    def leave(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor[0].transpose(0, 1).flip(0) if self.flipped else tensor[0].transpose(0, 1)


def _blocks(segments: Segments, window: int | None) -> Iterator[_Block]:
    query_end = key_end = 0
    for query_length, key_length in zip(segments.query_lengths, segments.key_lengths, strict=True):
        first_key, query_end, key_end = key_end, query_end + query_length, key_end + key_length
        if not segments.causal:
            yield _Block(slice(query_end - query_length, query_end), slice(first_key, key_end), False, merges=False)
            continue
        shift, reach = key_end - query_end, window or key_length
        for start in range(query_end - query_length, query_end, reach):
            stop = min(start + reach, query_end)
            yield _Block(slice(start, stop), slice(start + shift, stop + shift), causal=True, merges=False)
            seen_by_all = max(first_key, stop + shift - reach)
            if seen_by_all < start + shift:
                yield _Block(slice(start, stop), slice(seen_by_all, start + shift), causal=False)
            if (seen_by_first := max(first_key, start + shift - reach + 1)) < seen_by_all:
                yield _Block(slice(start, stop - 1), slice(seen_by_first, seen_by_all), causal=True, flipped=True)


def _block_forward(inputs: Sequence[torch.Tensor], causal: bool, scale: float) -> tuple[torch.Tensor, torch.Tensor]:
    if inputs[0].is_cpu:
        return aten._scaled_dot_product_flash_attention_for_cpu(*inputs, 0.0, causal, scale=scale)
    # Its own sliding window is of no use: autograd does not pass that to the backward kernel.
    output, lse, *_ = aten._scaled_dot_product_efficient_attention(*inputs, None, True, 0.0, causal, scale=scale)
    return output, lse[..., : output.shape[2]]


def _block_backward(tensors: Sequence[torch.Tensor], causal: bool, scale: float) -> Sequence[torch.Tensor]:
    if tensors[0].is_cpu and tensors[0].dtype == torch.bfloat16 and min(x.shape[2] for x in tensors[1:3]) >= 96:
        return attention_cpu.backward(tensors, causal, scale)
    if tensors[0].is_cpu:
        return aten._scaled_dot_product_flash_attention_for_cpu_backward(*tensors, 0.0, causal, scale=scale)
    *inputs, output, lse = tensors
    lse, unused = pad(lse, (0, -lse.shape[2] % 32), value=torch.inf).contiguous(), torch.zeros((), dtype=torch.int64)
    return aten._scaled_dot_product_efficient_attention_backward(
        *inputs, None, output, lse, unused, unused, 0.0, [True, True, True, False], causal, scale=scale
    )[:3]


def merge(
    output: torch.Tensor, lse: torch.Tensor, part: torch.Tensor, part_lse: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Attention over two sets of keys, from that over each."""
    return output.float().lerp(part.float(), (part_lse - lse).sigmoid()[..., None]), part_lse.logaddexp(lse)


def forward_with_lse(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, segments: Segments, scale: float, window: Any = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Of `fitted` tensors: the output, and the log-sum-exp of the scores as [tokens, heads]."""
    if _is_half_on_gpu(query):
        arguments = (*segments.varlen_arguments, 0.0, segments.causal, False)
        output, lse, *_ = aten._flash_attention_forward(query, key, value, *arguments, scale=scale)
        return output, lse.T
    output, lse = query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=torch.float32)
    for block in _blocks(segments, window):
        rows = block.queries
        inputs = block.enter(query, rows), block.enter(key, block.keys), block.enter(value, block.keys)
        part, part_lse = map(block.leave, _block_forward(inputs, block.causal, scale))
        output[rows], lse[rows] = merge(output[rows], lse[rows], part, part_lse) if block.merges else (part, part_lse)
    return output, lse


def backward_with_lse(
    tensors: Sequence[torch.Tensor], segments: Segments, scale: float, window: int | None = None
) -> list[torch.Tensor]:
    """`tensors` are the gradient, the query, key and value, the output and its log-sum-exp.

    Given the result over all keys, the backward pass over any of them is exact.
    """
    if _is_half_on_gpu(tensors[0]):
        unused = tensors[0].new_zeros(2, dtype=torch.uint64)  # the state of dropout
        arguments = (tensors[5].T.contiguous(), *segments.varlen_arguments, 0.0, segments.causal, unused, unused)
        return list(aten._flash_attention_backward(*tensors[:5], *arguments, scale=scale))
    totals = [tensor.new_zeros(tensor.shape) for tensor in tensors[1:4]]
    for block in _blocks(segments, window):
        rows = (block.queries, block.queries, block.keys, block.keys, block.queries, block.queries)
        parts = _block_backward(list(map(block.enter, tensors, rows)), block.causal, scale)
        for total, place, part in zip(totals, rows[1:4], parts, strict=True):
            total[place].add_(block.leave(part))
    return totals


class _BlockAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *settings: Any) -> torch.Tensor:
        output, lse = forward_with_lse(query, key, value, *settings)
        ctx.save_for_backward(query, key, value, output, lse)
        ctx.settings = settings
        return output

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return *backward_with_lse((gradient.contiguous(), *ctx.saved_tensors), *ctx.settings), None, None, None


def check_lse_kernels(query: torch.Tensor) -> None:
    if query.is_cuda:
        _check_lse_kernels(query.dtype, query.shape[-1])


@functools.cache
def _check_lse_kernels(dtype: torch.dtype, channels: int) -> None:
    for segments in (Segments([150, 2], [150, 2]), Segments([150, 2], [75, 1], causal=False)):

        def kernel(*inputs: torch.Tensor, segments: Segments = segments) -> torch.Tensor:
            return _BlockAttention.apply(*fitted(*inputs), segments, channels**-0.5, None)[..., :channels]

        check_on_gpu("ring", kernel, [(152, 4, channels), *[(sum(segments.key_lengths), 2, channels)] * 2], dtype)
