"""Taking each token to its experts and back, for Megatron-Core's MoE layer.

Without Transformer Engine, Megatron-Core's own dispatcher adds a token's results up in bf16 and in no fixed order, and
sorts with a slice for each expert and rank. Here every move is a gather, in both passes.
"""

from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.token_dispatcher import MoETokenDispatcher

from bridge.layers.fusion import fused
from bridge.runtime.device import upload


@fused
def _sum_rows(rows: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    return rows.index_select(0, places.flatten()).unflatten(0, places.shape).sum(1)


class _Sorting:
    """Copies each row once for each of its `keys`, which are [row, copy], and puts the copies in the keys' order."""

    def __init__(self, keys: torch.Tensor) -> None:
        self.order = keys.flatten().argsort(stable=True)
        self.sources, self.places = self.order // keys.shape[1], self.order.argsort().view_as(keys)

    def move(self, rows: torch.Tensor, back: bool) -> torch.Tensor:
        if not back:
            return rows.index_select(0, self.sources)
        return _sum_rows(rows, self.places) if self.places.shape[1] > 1 else rows.index_select(0, self.places[:, 0])


class _Move(torch.autograd.Function):
    """Each direction is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, sorting: _Sorting, back: bool) -> torch.Tensor:
        ctx.sorting, ctx.back = sorting, back
        return sorting.move(rows.detach(), back)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return ctx.sorting.move(gradient.contiguous(), not ctx.back), None, None


class _Dispatcher(MoETokenDispatcher):
    """Rows are sorted by expert, sent over EP, gathered over expert TP, and sorted again if several ranks sent them."""

    def dispatch_preprocess(
        self, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        self._count(chosen)
        experts = chosen.byte().topk(self.config.moe_router_topk).indices
        self.shape, self.outward = hidden.shape, _Sorting(experts)
        rows = _Move.apply(hidden.flatten(0, 1), self.outward, False)
        return rows, weights.gather(1, experts).flatten().index_select(0, self.outward.order)

    def _count(self, chosen: torch.Tensor) -> None:
        counts = tensor_parallel.gather_from_sequence_parallel_region(chosen.sum(0), group=self.tp_ep_group)
        if self.tp_ep_group.size() == 1:  # nothing is sent, so the host need not wait for the counts
            self.counts, self.sent, self.received, self.gathered = counts[None, None], None, None, None
            return
        counts = counts.cpu().view(self.ep_size, self.tp_size, self.ep_size, -1)  # from (EP, TP), to (EP, expert)
        self.counts = counts[:, :, self.ep_rank].transpose(0, 1)
        self.sent = counts[self.ep_rank, self.tp_rank].sum(1).tolist()
        self.received, self.gathered = self.counts[self.tp_rank].sum(1).tolist(), self.counts.sum((1, 2)).tolist()

    def token_dispatch(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        return [tensor_parallel.all_to_all(self.ep_group, tensor, self.received, self.sent) for tensor in tensors]

    def dispatch_postprocess(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        gather, counts = tensor_parallel.gather_from_sequence_parallel_region, self.counts.flatten(0, 1)
        rows, weights = (gather(tensor, group=self.tp_group, output_split_sizes=self.gathered) for tensor in tensors)
        self.inward = None
        if min(counts.shape) > 1:
            experts = torch.arange(counts.shape[1], device=rows.device).repeat(len(counts))
            self.inward = _Sorting(experts.repeat_interleave(upload(counts.flatten()), output_size=len(rows))[:, None])
            rows, weights = (_Move.apply(tensor, self.inward, False) for tensor in (rows, weights))
        return rows, counts.sum(0), weights

    def combine_preprocess(self, rows: torch.Tensor) -> torch.Tensor:
        rows = _Move.apply(rows, self.inward, True) if self.inward else rows
        scatter = tensor_parallel.reduce_scatter_to_sequence_parallel_region
        return scatter(rows, group=self.tp_group, input_split_sizes=self.gathered) if self.tp_size > 1 else rows

    def token_combine(self, rows: torch.Tensor) -> torch.Tensor:
        return tensor_parallel.all_to_all(self.ep_group, rows, self.sent, self.received)

    def combine_postprocess(self, rows: torch.Tensor) -> torch.Tensor:
        return _Move.apply(rows, self.outward, True).view(self.shape)


def moe_layer(config: Any, *, pg_collection: Any, **rest: Any) -> MoELayer:
    layer = MoELayer(config, pg_collection=pg_collection, **rest)
    layer.token_dispatcher = _Dispatcher(config, pg_collection)
    return layer
