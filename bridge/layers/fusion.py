"""Fusing runs of element-wise work into one kernel."""

import functools
from collections.abc import Callable
from typing import Any

import torch


def is_compiled(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


def fused[F: Callable[..., Any]](function: F) -> F:
    """Compiled on a GPU, once for all token counts (the first axis). Eager on CPU, which then needs no compiler."""

    @functools.cache
    def compiled() -> Any:
        # That kind of kernel appears only at sizes that no check reaches, and has given wrong gradients for norms.
        return torch.compile(function, options={"triton.mix_order_reduction": False})

    @functools.wraps(function)
    def run(*args: Any) -> Any:
        if not is_compiled(args[0]) or len(args[0]) < 2:  # the compiler would specialise on 0 and 1
            return function(*args)
        # One function serves dense layers, experts and towers, with gradients and without: more than the default of 8.
        if torch._dynamo.config.recompile_limit < 64:  # in each thread, autograd's included
            torch._dynamo.config.recompile_limit = 64
        for tensor in filter(torch.is_tensor, args):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled()(*args)

    return run  # type: ignore[return-value]


@fused
def _swiglu(gate_and_up: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor:
    gate, up = gate_and_up.chunk(2, dim=-1)
    product = torch.nn.functional.silu(gate).mul_(up)
    return product if weights is None else (product * weights).to(product.dtype)


class _CpuSwiGLU(torch.autograd.Function):
    """Keeps only its inputs for the backward pass, as the compiled one does."""

    @staticmethod
    def forward(ctx: Any, gate_and_up: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor:
        ctx.save_for_backward(gate_and_up, weights)
        return _swiglu(gate_and_up, weights)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        gate_and_up, weights = ctx.saved_tensors
        result, weights_gradient = torch.empty_like(gate_and_up), None
        (gate, up), (to_gate, to_up) = gate_and_up.chunk(2, dim=-1), result.chunk(2, dim=-1)
        activated = torch.nn.functional.silu(gate)
        if weights is not None:
            weights_gradient = (activated * up * gradient).sum(-1, keepdim=True, dtype=weights.dtype)
            gradient = (gradient * weights).to(gradient.dtype)
        torch.mul(gradient, activated, out=to_up)
        torch.ops.aten.silu_backward(torch.mul(gradient, up, out=activated), gate, grad_input=to_gate)
        return result, weights_gradient


def swiglu(gate_and_up: torch.Tensor, weights: torch.Tensor | None = None) -> torch.Tensor:
    """`weights` has one factor for each row."""
    return (_swiglu if is_compiled(gate_and_up) else _CpuSwiGLU.apply)(gate_and_up, weights)


class _CpuRMSNorm(torch.autograd.Function):
    """Keeps its input and a factor for each row, as the GPU's kernel does. torch's own keeps two fp32 copies."""

    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        wide = inputs.float()
        factors = (wide.square().mean(-1, keepdim=True) + eps).rsqrt()
        ctx.save_for_backward(inputs, weight, factors)
        return (wide * factors).mul_(weight).to(inputs.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None, None]:
        inputs, weight, factors = ctx.saved_tensors
        normed, weight = inputs * factors, weight.float()
        products = normed * gradient
        along = (products @ weight)[..., None] / len(weight)
        weight_gradient = products.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        return (gradient * weight).addcmul_(normed, along, value=-1).mul_(factors), weight_gradient, None


def rms_norm(inputs: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    if inputs.is_cpu:
        return _CpuRMSNorm.apply(inputs, weight, eps)
    return torch.rms_norm(inputs, weight.shape, weight, eps)
