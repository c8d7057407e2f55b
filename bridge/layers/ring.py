"""Context parallelism in a ring: keys and values pass from rank to rank, while each attends to those that it holds."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from bridge.layers.attention_kernels import backward_with_lse, check_lse_kernels, fitted, forward_with_lse, merge
from bridge.layers.row import Row


def attend_in_ring(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, row: Row, scale: float, group: Any
) -> torch.Tensor:
    check_lse_kernels(query)
    query, *pair = fitted(query, key, value)
    return _Ring.apply(query, torch.stack(pair), row, scale, group)[..., : value.shape[-1]]


def _pass_on(tensor: torch.Tensor, group: Any) -> Callable[[], torch.Tensor]:
    """Starts the transfer. The result waits for what the rank before has sent."""
    arriving, ranks = torch.empty_like(tensor), dist.get_process_group_ranks(group)
    after, before = (ranks[(group.rank() + step) % len(ranks)] for step in (1, -1))
    transfers = dist.batch_isend_irecv(
        [dist.P2POp(dist.isend, tensor, after, group), dist.P2POp(dist.irecv, arriving, before, group)]
    )

    def arrived() -> torch.Tensor:
        for transfer in transfers:
            transfer.wait()
        return arriving

    return arrived


def _circulate(pair: torch.Tensor, group: Any) -> Iterator[tuple[int, torch.Tensor]]:
    """Each rank's keys and values, this one's first. The next are on their way while these are used."""
    for step in range(group.size()):
        arrived = _pass_on(pair, group) if step < group.size() - 1 else None
        yield (group.rank() - step) % group.size(), pair
        pair = arrived() if arrived else pair


class _Ring(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: torch.Tensor, pair: torch.Tensor, row: Row, scale: float, group: Any) -> torch.Tensor:
        for source, held in _circulate(pair, group):
            segments, queries, keys = row.ring_step(source)
            part, part_lse = forward_with_lse(query[queries], held[0, keys], held[1, keys], segments, scale)
            if source == group.rank():
                output, lse = part.float(), part_lse
            else:
                output[queries], lse[queries] = merge(output[queries], lse[queries], part, part_lse)
        output = output.to(query.dtype)
        ctx.save_for_backward(query, pair, output, lse)
        ctx.row, ctx.scale, ctx.group = row, scale, group
        return output

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        """The gradients of keys and values follow them round the ring, in fp32, and so arrive home."""
        (query, pair, output, lse), gradient = ctx.saved_tensors, gradient.contiguous()
        to_query, arrived = torch.zeros_like(query, dtype=torch.float32), None
        for source, held in _circulate(pair, ctx.group):
            segments, queries, keys = ctx.row.ring_step(source)
            tensors = gradient[queries], query[queries], held[0, keys], held[1, keys], output[queries], lse[queries]
            parts = backward_with_lse(tensors, segments, ctx.scale)
            to_query[queries] += parts[0]
            to_pair = arrived() if arrived else torch.zeros_like(pair, dtype=torch.float32)
            to_pair[:, keys] += torch.stack(parts[1:])
            arrived = _pass_on(to_pair, ctx.group)
        assert arrived
        return to_query.to(query.dtype), arrived().to(pair.dtype), None, None, None
