"""Fusing runs of element-wise work into one kernel."""

import functools
from collections.abc import Callable
from typing import Any

import torch


def fused[F: Callable[..., Any]](function: F) -> F:
    """Compiled on a GPU, once for all token counts (the first axis). Eager on CPU, which then needs no compiler."""

    @functools.cache
    def compiled() -> Any:
        # One function serves dense layers, experts and towers, with gradients and without: more than the default of 8.
        torch._dynamo.config.recompile_limit = max(64, torch._dynamo.config.recompile_limit)
        return torch.compile(function)

    @functools.wraps(function)
    def run(*args: Any) -> Any:
        if not args[0].is_cuda or len(args[0]) < 2:  # the compiler would specialise on 0 and 1
            return function(*args)
        for tensor in filter(torch.is_tensor, args):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled()(*args)

    return run  # type: ignore[return-value]


@fused
def swiglu(gate_and_up: torch.Tensor, weights: torch.Tensor | None = None) -> torch.Tensor:
    gate, up = gate_and_up.chunk(2, dim=-1)
    product = torch.nn.functional.silu(gate) * up
    return product if weights is None else (product * weights).to(product.dtype)
