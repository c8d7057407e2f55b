"""Megatron-Core's parallel linears, with weight gradients added straight into DDP's fp32 buffer."""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel


def add_weight_gradient(total: torch.Tensor, output_gradient: torch.Tensor, inputs: torch.Tensor) -> None:
    if total.dtype == inputs.dtype:
        total.addmm_(output_gradient.T, inputs)
    elif total.is_cuda:
        torch.addmm(total, output_gradient.T, inputs, out_dtype=total.dtype, out=total)
    else:
        total.add_(output_gradient.T @ inputs)


def gradient_total(weight: Any) -> torch.Tensor:
    """Where a backward pass adds the gradient of `weight`. It then returns `reported(weight, total)` to autograd."""
    return weight.main_grad if hasattr(weight, "main_grad") else torch.zeros_like(weight)


def reported(weight: Any, total: torch.Tensor) -> torch.Tensor | None:
    if not hasattr(weight, "main_grad"):
        return total
    if getattr(weight, "zero_out_wgrad", False):  # tied: the embedding's own gradient is what wakes DDP
        return None
    weight.grad_added_to_main_grad = True
    return torch.empty_like(weight)  # wakes DDP, which does not read it


def _gather_rows(rows: torch.Tensor, group: Any) -> tuple[torch.Tensor, Any]:
    whole = rows.new_empty((len(rows) * group.size(), *rows.shape[1:]))
    return whole, dist.all_gather_into_tensor(whole, rows.contiguous(), group=group, async_op=True)


class _Linear(torch.autograd.Function):
    """Each of the backward pass's two transfers hides behind one of its two products."""

    @staticmethod
    def forward(
        ctx: Any, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, group: Any, gathers: bool
    ) -> torch.Tensor:
        ctx.save_for_backward(inputs)
        ctx.weight, ctx.group, ctx.gathers = weight, group, gathers
        if gathers:
            inputs, transfer = _gather_rows(inputs, group)
            transfer.wait()
        return torch.nn.functional.linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (inputs,), weight, group = ctx.saved_tensors, ctx.weight, ctx.group
        _, trains_weight, trains_bias, *_ = ctx.needs_input_grad
        local_shape, transfer = inputs.shape, None
        if ctx.gathers and trains_weight:
            inputs, transfer = _gather_rows(inputs, group)
        input_gradient = gradient @ weight
        if transfer:
            transfer.wait()
        if ctx.gathers:
            whole, input_gradient = input_gradient, input_gradient.new_empty(local_shape)
            transfer = dist.reduce_scatter_tensor(input_gradient, whole, group=group, async_op=True)
        elif group is not None:
            transfer = dist.all_reduce(input_gradient, group=group, async_op=True)
        gradient, weight_gradient = gradient.flatten(0, -2), None
        if trains_weight:
            add_weight_gradient(total := gradient_total(weight), gradient, inputs.flatten(0, -2))
            weight_gradient = reported(weight, total)
        if transfer:
            transfer.wait()
        return input_gradient, weight_gradient, gradient.sum(0) if trains_bias else None, None, None


class _Accumulating:
    def _forward_impl(
        self, input: torch.Tensor, weight: torch.Tensor, *, allreduce_dgrad: bool, sequence_parallel: bool, **rest: Any
    ) -> torch.Tensor:
        group = rest["tp_group"] if allreduce_dgrad or sequence_parallel else None
        return _Linear.apply(input, weight, rest["bias"], group, sequence_parallel)


class ColumnLinear(_Accumulating, tensor_parallel.ColumnParallelLinear):
    pass


class RowLinear(_Accumulating, tensor_parallel.RowParallelLinear):
    pass
