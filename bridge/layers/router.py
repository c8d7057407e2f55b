"""Routing tokens to experts as `transformers` does, and keeping the experts' loads in balance."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.transformer.module import MegatronModule

from bridge.layers.linear import replicated_parameter
from bridge.layers.row import Row
from bridge.runtime.device import current_device


@dataclass(frozen=True)
class Routing:
    top_k: int
    is_sigmoid: bool = False  # or else softmax
    normalises: bool = False  # the chosen experts' weights
    scale: float = 1.0
    has_bias: bool = False  # which steers the choice but not the weights
    groups: tuple[int, int] = (1, 1)  # how many there are, and how many of the best a token may use


class Balance:
    """One step's loads and balance loss, for all of a model's routers.

    A layer's loss is the mean over real tokens of E x sum(f x p), where p is the token's probabilities and f the share
    of its own document's choices that each expert got. So it depends on no layout and on no packing.
    """

    def __init__(self, layers: int, experts: int, coefficient: float, bias_rate: float) -> None:
        self.coefficient, self.bias_rate = coefficient, bias_rate
        self.loads = torch.zeros((layers, experts), dtype=torch.int64, device=current_device())
        self.loss_sum = torch.zeros((), dtype=torch.float64, device=current_device())
        self.weight = 1.0  # of a real token's term beside a supervised token's loss
        self.is_recording = False  # so not while a layer is recomputed

    def reset(self, weight: float) -> None:
        self.weight = weight
        self.loads.zero_()
        self.loss_sum.zero_()

    def finish(self, routers: Sequence["Router"], tokens: int, updates: bool) -> dict[str, Any]:
        """Collective. Moves each bias towards an even load, and returns the step's metrics."""
        dist.all_reduce(self.loads)
        dist.all_reduce(self.loss_sum)
        largest = self.loss_sum.new_zeros(())
        for router in (router for router in routers if router.routing.has_bias):
            loads = self.loads[router.layer]
            router.expert_bias += (loads.sum() - loads * len(loads)).sign() * (self.bias_rate * updates)
            largest = largest.maximum(router.expert_bias.abs().max())
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        loads = self.loads.cpu()
        layer = int(loads.amax(1).argmax())
        return {
            "balance_loss": self.loss_sum.item() / tokens,
            "expert_bias_max": largest.item(),
            "expert_imbalance": float(loads[layer].max() / loads[layer].double().mean()),
            "expert_load_layer": layer,
            "expert_load": loads[layer].tolist(),
        }


class _AlsoMinimise(torch.autograd.Function):
    """Passes `carrier` on, and has its backward pass start that of `loss` too, on whichever stage this is."""

    @staticmethod
    def forward(ctx: Any, carrier: torch.Tensor, loss: torch.Tensor) -> torch.Tensor:
        return carrier.view_as(carrier)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return gradient, gradient.new_ones(())


class Router(MegatronModule):
    def __init__(self, config: Any, pg_collection: Any, *, routing: Routing, balance: Balance, **_: Any) -> None:
        super().__init__(config)
        self.routing, self.balance, self.groups = routing, balance, pg_collection
        self.weight = replicated_parameter(config, config.num_moe_experts, config.hidden_size)
        if routing.has_bias:
            self.register_buffer("expert_bias", torch.zeros(config.num_moe_experts, device=current_device()))

    def set_layer_number(self, layer_number: int) -> None:
        self.layer = layer_number - 1

    def forward(
        self, hidden: torch.Tensor, *_: Any, packed_seq_params: Any = None, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        routing = self.routing
        logits = hidden.flatten(0, 1).float() @ self.weight.float().T
        scores = logits.sigmoid() if routing.is_sigmoid else logits.softmax(1)
        # Logits keep their order where scores round to the same value.
        chosen = self._choose(scores.detach() + self.expert_bias if routing.has_bias else logits.detach())
        weights = scores * chosen
        if routing.normalises:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        weights = weights * routing.scale
        is_trained = torch.is_grad_enabled() and self.balance.coefficient > 0
        if self.training and (is_trained or self.balance.is_recording):
            loss = self._balance_loss(scores, chosen, self._documents(hidden, packed_seq_params))
            if is_trained:
                weights = _AlsoMinimise.apply(weights, loss * (self.balance.coefficient * self.balance.weight))
        return weights, chosen

    def _choose(self, merits: torch.Tensor) -> torch.Tensor:
        count, allowed = self.routing.groups
        if allowed < count:
            grouped = merits.unflatten(1, (count, -1))
            best = grouped.topk(min(2, grouped.shape[2])).values.sum(2).topk(allowed).indices
            barred = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter_(1, best, False)
            merits = grouped.masked_fill(barred[..., None], -torch.inf).flatten(1)
        return torch.zeros_like(merits, dtype=torch.bool).scatter_(1, merits.topk(self.routing.top_k).indices, True)

    def _documents(self, hidden: torch.Tensor, params: Any) -> tuple[torch.Tensor, int]:
        if params is None:
            return torch.arange(hidden.shape[1], device=hidden.device).repeat(len(hidden)), hidden.shape[1]
        row = Row.of(params, self.groups.cp.rank(), self.groups.cp.size())
        return row.documents.split(len(hidden))[self.groups.tp.rank()], len(row.lengths)

    def _balance_loss(
        self, scores: torch.Tensor, chosen: torch.Tensor, places: tuple[torch.Tensor, int]
    ) -> torch.Tensor:
        """Summed over this rank's real tokens."""
        documents, count = places
        choices = scores.new_zeros((count + 1, scores.shape[1])).index_add_(0, documents, chosen.float())
        choices[count] = 0  # padding
        if self.balance.is_recording:
            self.balance.loads[self.layer] += choices.sum(0).long()
        if self.groups.tp_cp.size() > 1:
            dist.all_reduce(choices, group=self.groups.tp_cp)
        shares = choices / choices.sum(1, keepdim=True).clamp(min=1)
        probabilities = scores / (scores.sum(1, keepdim=True) + 1e-20)
        loss = (probabilities * shares[documents]).sum() * scores.shape[1]
        if self.balance.is_recording:
            self.balance.loss_sum += loss.detach()
        return loss
