"""Attention over chosen tiles on CPU: torch's flash kernel, on the keys of a few query tiles at a time.

Tensors are [tiles, slots, heads, channels], `chosen` is [heads, tiles, kept], and `lengths` counts each tile's tokens.
Batched products would round the scores of bf16 inputs, which ruins large ones.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

aten = torch.ops.aten
_BATCH_ELEMENTS = 2**18  # of gathered keys for each thread, so that they stay in its cache


def forward(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, chosen: torch.Tensor, lengths: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and its log-sum-exp."""
    output, lse = torch.zeros_like(query), query.new_zeros(query.shape[:3], dtype=torch.float32)
    for head in range(len(chosen)):
        for batch in _batches(key[:, :, head], value[:, :, head], chosen[head], lengths):
            results = aten._scaled_dot_product_flash_attention_for_cpu(
                batch.read(query[:, :, head]), batch.key, batch.value, attn_mask=batch.mask
            )
            for tensor, result in zip((output, lse), results, strict=True):
                batch.write(tensor[:, :, head], result)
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
    dq, dk, dv = torch.zeros_like(query), torch.empty_like(key), torch.empty_like(value)
    for head in range(len(chosen)):
        totals = lse.new_zeros(2, *key[:, :, head].shape)
        for batch in _batches(key[:, :, head], value[:, :, head], chosen[head], lengths):
            do, q, *results = (batch.read(x[:, :, head]) for x in (gradient, query, output, lse))
            query_part, *parts = aten._scaled_dot_product_flash_attention_for_cpu_backward(
                do, q, batch.key, batch.value, *results, 0.0, False, attn_mask=batch.mask
            )
            batch.write(dq[:, :, head], query_part)
            for total, part in zip(totals, parts, strict=True):
                runs = part.float().reshape(len(batch.runs), -1)
                total.view(-1, runs.shape[1]).index_add_(0, batch.runs, runs)
        dk[:, :, head], dv[:, :, head] = totals
    return dq, dk, dv


class _Batch(NamedTuple):
    """Query tiles of one head, each with the tokens of its chosen tiles, padded to one length."""

    tiles: torch.Tensor
    queries: int
    runs: torch.Tensor  # where the keys came from, counted in the runs of slots that were gathered
    key: torch.Tensor
    value: torch.Tensor
    mask: torch.Tensor | None

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor[:, None, : self.queries].index_select(0, self.tiles)

    def write(self, tensor: torch.Tensor, part: torch.Tensor) -> None:
        tensor[:, None, : self.queries].index_copy_(0, self.tiles, part)


def _batches(key: torch.Tensor, value: torch.Tensor, chosen: torch.Tensor, lengths: torch.Tensor) -> Iterator[_Batch]:
    """Padding can be most of a ragged grid's work, so it is left out, and tiles of like size share a batch."""
    (_, slots, channels), run = key.shape, math.gcd(key.shape[1], *lengths.tolist())
    key, value = (x.contiguous().view(-1, run * channels) for x in (key, value))
    starts = torch.arange(0, slots, run)
    real_first = (starts >= lengths[chosen, None]).flatten(1).argsort(stable=True)
    runs = ((chosen[..., None] * slots + starts) // run).flatten(1).gather(1, real_first)
    key_counts, most = lengths[chosen].sum(1), chosen.shape[1] * slots
    size = torch.get_num_threads() * max(1, _BATCH_ELEMENTS // (most * channels))
    for tiles in (lengths.long() * most + key_counts).argsort().split(size):
        counts = key_counts[tiles]
        # Rounded up to whole tiles, since the bf16 kernel generates code for each shape.
        width, mask = math.ceil(int(counts.max()) / slots) * slots, None
        if counts.min() < width:
            mask = torch.where(torch.arange(width) < counts.view(-1, 1, 1, 1), 0.0, -torch.inf).to(key.dtype)
        picks = runs[tiles, : width // run].flatten()
        keys, values = (x.index_select(0, picks).view(-1, 1, width, channels) for x in (key, value))
        yield _Batch(tiles, int(lengths[tiles].max()), picks, keys, values, mask)
