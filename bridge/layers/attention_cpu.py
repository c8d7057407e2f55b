"""Attention's backward pass in bf16 on CPU, as batched products. From a few hundred tokens on, they are up to
twice as fast as torch's own kernel.

A bf16 product rounds its result, which would ruin large scores. So what each row must lose, its log-sum-exp or its
mean gradient, goes into the product as further channels, and only the small difference is rounded.
"""

import functools
from collections.abc import Sequence

import torch
from torch.nn.functional import pad

_ROWS = 384  # of a product: enough for its speed, and few enough that a causal mask skips most of what it hides
_TERMS = 4  # bf16 numbers that add up to one in fp32, and keep the channels even


def _less(rows: torch.Tensor, amounts: torch.Tensor) -> torch.Tensor:
    terms = []
    for _ in range(_TERMS):
        terms.append(amounts.to(rows.dtype))
        amounts = amounts - terms[-1]
    return torch.cat([rows, torch.stack(terms, dim=-1)], dim=-1)


@functools.cache
def _mask(tokens: int, group: int) -> torch.Tensor:
    return torch.full((tokens, tokens), -torch.inf, dtype=torch.bfloat16).triu(1).repeat_interleave(group, dim=0)


def backward(tensors: Sequence[torch.Tensor], causal: bool, scale: float) -> list[torch.Tensor]:
    """Takes and returns what torch's kernel does, as [1, heads, tokens, channels]. Causal is from the top left."""
    gradient, query, key, value, output, lse = (tensor[0] for tensor in tensors)
    (heads, tokens, channels), kv_heads = query.shape, len(key)
    group = heads // kv_heads

    def folded(rows: torch.Tensor) -> torch.Tensor:
        """The queries that share a KV head are rows of one matrix."""
        return rows.unflatten(0, (kv_heads, group)).transpose(1, 2).flatten(1, 2)

    scaled_product = functools.partial(torch.baddbmm, query.new_zeros(()), beta=0, alpha=scale)
    queries = folded(_less(query, lse / scale))
    gradients = folded(_less(gradient, torch.linalg.vecdot(gradient.float(), output.float())))
    keys, values = (pad(rows, (0, _TERMS), value=-1) for rows in (key, value))
    step = max(64, _ROWS // max(group, 2 * causal))
    to_queries, (to_keys, to_values) = [], torch.zeros(2, *key.shape)
    for start in range(0, tokens, step):
        rows, seen = slice(start * group, (start + step) * group), slice(start + step if causal else None)
        q, g, k, v = (x.contiguous() for x in (queries[:, rows], gradients[:, rows], keys[:, seen], values[:, seen]))
        weights = scaled_product(q, k.mT)
        if causal:
            diagonal = weights[:, :, start:]
            diagonal += _mask(step, group)[: diagonal.shape[1], : diagonal.shape[2]]
        to_values[:, seen] += weights.exp_().mT @ g[..., :channels]
        to_scores = weights.mul_(g @ v.mT)
        to_queries.append(scaled_product(to_scores, k[..., :channels]))
        to_keys[:, seen] += to_scores.mT @ q[..., :channels]
    to_query = torch.cat(to_queries, dim=1).unflatten(1, (tokens, group)).transpose(1, 2).flatten(0, 1)
    return [part.to(query.dtype)[None] for part in (to_query, to_keys * scale, to_values)]
