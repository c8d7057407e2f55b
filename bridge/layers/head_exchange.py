"""Context parallelism by all-to-all: each rank attends over the whole row, for some of the heads."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.tensor_parallel import all_to_all


def attend_by_heads(
    attend: Callable[[torch.Tensor], torch.Tensor], heads: torch.Tensor, width: int, group: Any
) -> torch.Tensor:
    """`heads` is [tokens, heads, channels]. `attend` gets all ranks' tokens in rank order, and returns `width`
    channels. The ranks need not divide the heads.
    """
    if (size := group.size()) == 1:
        return attend(heads)
    tokens, count = heads.shape[:2]
    shares = [count // size + (rank < count % size) for rank in range(size)]
    mine = shares[group.rank()]
    arrived = all_to_all(group, heads.transpose(0, 1).contiguous(), [mine] * size, shares)
    whole = arrived.unflatten(0, (size, mine)).transpose(1, 2).flatten(0, 1)
    output = attend(whole) if mine else whole[..., :width]  # with no head, it still joins the backward pass's transfers
    leaving = output.unflatten(0, (size, tokens)).transpose(1, 2).flatten(0, 1)
    return all_to_all(group, leaving.contiguous(), shares, [mine] * size).transpose(0, 1)
