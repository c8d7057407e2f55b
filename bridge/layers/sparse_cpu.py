"""Attention over chosen tiles on CPU: torch's flash kernel, on the keys of a few query tiles at a time.

Tensors are [tiles, slots, heads, channels], `chosen` is [heads, tiles, kept], and `lengths` counts each tile's tokens.
"""

from collections.abc import Iterator

import torch

aten = torch.ops.aten
_CHUNK_ELEMENTS = 2**18  # of gathered keys for each thread, so that they stay in its cache


def forward(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, chosen: torch.Tensor, lengths: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and its log-sum-exp."""
    output, lse = torch.empty_like(query), query.new_empty(query.shape[:3], dtype=torch.float32)
    for head in range(len(chosen)):
        for rows, keys, values, mask in _gathered(key[:, :, head], value[:, :, head], chosen[head], lengths):
            output[rows, None, :, head], lse[rows, None, :, head] = aten._scaled_dot_product_flash_attention_for_cpu(
                query[rows, None, :, head], keys, values, attn_mask=mask
            )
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
    query_gradient, key_gradient, value_gradient = (torch.empty_like(query) for _ in range(3))
    for head in range(len(chosen)):
        totals = lse.new_zeros(2, *key[:, :, head].shape)
        for rows, keys, values, mask in _gathered(key[:, :, head], value[:, :, head], chosen[head], lengths):
            place = rows, None, slice(None), head
            query_gradient[place], *parts = aten._scaled_dot_product_flash_attention_for_cpu_backward(
                gradient[place], query[place], keys, values, output[place], lse[place], 0.0, False, attn_mask=mask
            )
            for total, part in zip(totals, parts, strict=True):
                total.index_add_(0, chosen[head, rows].flatten(), part.float().view(-1, *total.shape[1:]))
        key_gradient[:, :, head], value_gradient[:, :, head] = totals
    return query_gradient, key_gradient, value_gradient


def _gathered(
    key: torch.Tensor, value: torch.Tensor, chosen: torch.Tensor, lengths: torch.Tensor
) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor, torch.Tensor | None]]:
    """For one head, runs of query tiles with their keys, values and padding mask, as batches for the kernel."""
    (tiles, slots, channels), kept = key.shape, chosen.shape[1]
    key, value, is_padding = key.contiguous(), value.contiguous(), torch.arange(slots) >= lengths[:, None]
    bias = key.new_zeros(tiles, slots).masked_fill_(is_padding, -torch.inf) if is_padding.any() else None
    step = torch.get_num_threads() * max(1, _CHUNK_ELEMENTS // (kept * slots * channels))
    for start in range(0, tiles, step):
        picks = chosen[start : start + step].flatten()
        keys, values = (x.index_select(0, picks).view(-1, 1, kept * slots, channels) for x in (key, value))
        mask = None if bias is None else bias.index_select(0, picks).view(-1, 1, 1, kept * slots)
        yield slice(start, start + step), keys, values, mask
