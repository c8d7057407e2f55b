"""Flash attention over chosen tiles on a GPU. Nothing is added atomically, so results repeat to the bit.

Tensors are [tiles, slots, heads, channels], `chosen` is [heads, tiles, kept], and `lengths` counts each tile's tokens.
Padding slots hold zeros, in the output's gradient too, so only keys need a mask. A program owns one block of a tile's
slots in one head, and walks over the blocks of the tiles that it is paired with. Logarithms are to base 2.
"""

from typing import Any

import torch
import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)
_OPTIONS = {"num_warps": 4, "num_stages": 3, "enable_fp_fusion": True}
# One binary for all counts, so that the one that is checked is the one that runs.
_kernel = triton.jit(do_not_specialize=["heads", "kept"])


@triton.jit
def _block_of(
    tile: tl.tensor, part: tl.tensor, heads: tl.tensor, slots: tl.constexpr, channels: tl.constexpr, size: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A block's slots within the tile, and the offsets and mask of its elements in this program's head."""
    rows, columns = part * size + tl.arange(0, size), tl.arange(0, max(16, triton.next_power_of_2(channels)))
    first = (tile.to(tl.int64) * slots * heads + tl.program_id(1)) * channels
    inside = (rows[:, None] < slots) & (columns[None, :] < channels)
    return rows, first + (rows[:, None] * heads * channels + columns[None, :]), inside


@triton.jit
def _pair_of(tile: tl.tensor, parts: tl.constexpr) -> tl.tensor:
    """The tile's place in a tensor that starts with [heads, tiles]."""
    return tl.program_id(1).to(tl.int64) * (tl.num_programs(0) // parts) + tile


@_kernel
def _forward(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    output: tl.tensor,
    lse: tl.tensor,
    chosen: tl.tensor,
    lengths: tl.tensor,
    kept: tl.tensor,
    heads: tl.tensor,
    slots: tl.constexpr,
    channels: tl.constexpr,
    size: tl.constexpr,
) -> None:
    parts: tl.constexpr = (slots + size - 1) // size
    tile, scale = tl.program_id(0) // parts, channels**-0.5
    rows, own, own_inside = _block_of(tile, tl.program_id(0) % parts, heads, slots, channels, size)
    pair, q = _pair_of(tile, parts), tl.load(query + own, own_inside, 0.0)
    total = tl.zeros(q.shape, tl.float32)
    peak, mass = tl.full([size], float("-inf"), tl.float32), tl.zeros([size], tl.float32)
    for step in range(kept * parts):
        other = tl.load(chosen + pair * kept + step // parts)
        columns, theirs, inside = _block_of(other, step % parts, heads, slots, channels, size)
        k, v = tl.load(key + theirs, inside, 0.0), tl.load(value + theirs, inside, 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (scale * _LOG2_E)
        scores = tl.where(columns[None, :] < tl.load(lengths + other), scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))  # finite, since a tile's first block has a token
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = tl.dot(weights.to(v.dtype), v, total * decay[:, None], input_precision="ieee")
        peak, mass = new_peak, mass * decay + tl.sum(weights, 1)
    tl.store(output + own, total / mass[:, None], own_inside)
    tl.store(lse + pair * slots + rows, peak + tl.log2(mass), rows < slots)


@_kernel
def _query_backward(
    gradient: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    output: tl.tensor,
    query_gradient: tl.tensor,
    lse: tl.tensor,
    baselines: tl.tensor,
    chosen: tl.tensor,
    lengths: tl.tensor,
    kept: tl.tensor,
    heads: tl.tensor,
    slots: tl.constexpr,
    channels: tl.constexpr,
    size: tl.constexpr,
) -> None:
    """Also fills `baselines` with each query's product of its output and that output's gradient."""
    parts: tl.constexpr = (slots + size - 1) // size
    tile, scale = tl.program_id(0) // parts, channels**-0.5
    rows, own, own_inside = _block_of(tile, tl.program_id(0) % parts, heads, slots, channels, size)
    pair, q, do = _pair_of(tile, parts), tl.load(query + own, own_inside, 0.0), tl.load(gradient + own, own_inside, 0.0)
    baseline = tl.sum(do.to(tl.float32) * tl.load(output + own, own_inside, 0.0).to(tl.float32), 1)
    tl.store(baselines + pair * slots + rows, baseline, rows < slots)
    normalizer, dq = tl.load(lse + pair * slots + rows, rows < slots, 0.0), tl.zeros(q.shape, tl.float32)
    for step in range(kept * parts):
        other = tl.load(chosen + pair * kept + step // parts)
        columns, theirs, inside = _block_of(other, step % parts, heads, slots, channels, size)
        k, v = tl.load(key + theirs, inside, 0.0), tl.load(value + theirs, inside, 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (scale * _LOG2_E) - normalizer[:, None]
        weights = tl.exp2(tl.where(columns[None, :] < tl.load(lengths + other), scores, float("-inf")))
        slopes = weights * (tl.dot(do, tl.trans(v), input_precision="ieee") - baseline[:, None])
        dq = tl.dot(slopes.to(k.dtype), k, dq, input_precision="ieee")
    tl.store(query_gradient + own, dq * scale, own_inside)


@_kernel
def _key_backward(
    gradient: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    key_gradient: tl.tensor,
    value_gradient: tl.tensor,
    lse: tl.tensor,
    baselines: tl.tensor,
    choosers: tl.tensor,
    bounds: tl.tensor,
    lengths: tl.tensor,
    heads: tl.tensor,
    slots: tl.constexpr,
    channels: tl.constexpr,
    size: tl.constexpr,
) -> None:
    parts: tl.constexpr = (slots + size - 1) // size
    tile, scale = tl.program_id(0) // parts, channels**-0.5
    rows, own, own_inside = _block_of(tile, tl.program_id(0) % parts, heads, slots, channels, size)
    pair, is_real = _pair_of(tile, parts), rows[:, None] < tl.load(lengths + tile)
    k, v = tl.load(key + own, own_inside, 0.0), tl.load(value + own, own_inside, 0.0)
    dk, dv = tl.zeros(k.shape, tl.float32), tl.zeros(k.shape, tl.float32)
    first = tl.load(bounds + pair)
    for step in range((tl.load(bounds + pair + 1) - first).to(tl.int32) * parts):
        other = tl.load(choosers + first + step // parts)
        columns, theirs, inside = _block_of(other, step % parts, heads, slots, channels, size)
        q, do = tl.load(query + theirs, inside, 0.0), tl.load(gradient + theirs, inside, 0.0)
        queries = _pair_of(other, parts) * slots + columns
        normalizer = tl.load(lse + queries, columns < slots, 0.0)
        baseline = tl.load(baselines + queries, columns < slots, 0.0)
        scores = tl.dot(k, tl.trans(q), input_precision="ieee") * (scale * _LOG2_E) - normalizer[None, :]
        weights = tl.exp2(tl.where(is_real, scores, float("-inf")))
        dv = tl.dot(weights.to(do.dtype), do, dv, input_precision="ieee")
        slopes = weights * (tl.dot(v, tl.trans(do), input_precision="ieee") - baseline[None, :])
        dk = tl.dot(slopes.to(q.dtype), q, dk, input_precision="ieee")
    tl.store(key_gradient + own, dk * scale, own_inside)
    tl.store(value_gradient + own, dv, own_inside)


def forward(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, chosen: torch.Tensor, lengths: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and its log-sum-exp."""
    output, lse = torch.empty_like(query), query.new_empty(*chosen.shape[:2], query.shape[1], dtype=torch.float32)
    _launch(_forward, query, key, value, output, lse, chosen.contiguous(), lengths, chosen.shape[2])
    return output, lse


def backward(
    gradient: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    output: torch.Tensor,
    lse: torch.Tensor,
    chosen: torch.Tensor,
    lengths: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    dq, dk, dv, baselines = map(torch.empty_like, (query, key, value, lse))
    inputs = gradient.contiguous(), query, key, value
    _launch(_query_backward, *inputs, output, dq, lse, baselines, chosen.contiguous(), lengths, chosen.shape[2])
    _launch(_key_backward, *inputs, dk, dv, lse, baselines, *_invert(chosen), lengths)
    return dq, dk, dv


def _invert(chosen: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The query tiles, ordered by the head and key tile that they chose, and the bounds of each such run."""
    heads, tiles, kept = chosen.shape
    pairs = torch.arange(heads * tiles + 1, dtype=torch.int32, device=chosen.device)
    targets, order = (chosen.int() + pairs[:-1:tiles, None, None]).flatten().sort(stable=True)
    return (order // kept % tiles).int(), torch.searchsorted(targets, pairs)


def _launch(kernel: Any, *arguments: Any) -> None:
    tiles, slots, heads, channels = arguments[0].shape
    # Blocks of 16 KB at most fit the 99 KB of shared memory that the smallest Ampere and Ada chips have.
    row_bytes = triton.next_power_of_2(channels) * arguments[0].element_size()
    size = max(16, min(triton.next_power_of_2(slots), 2**14 // row_bytes))
    kernel[tiles * triton.cdiv(slots, size), heads](*arguments, heads, slots, channels, size, **_OPTIONS)
