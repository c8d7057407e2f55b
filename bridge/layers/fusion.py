"""Fusing runs of element-wise work into one kernel."""

import functools
from collections.abc import Callable
from typing import Any

import torch


def fused[F: Callable[..., Any]](function: F) -> F:
    """Compiled on a GPU, once for all token counts (the first axis). Eager on CPU, which then needs no compiler."""
    compiled = functools.cache(lambda: torch.compile(function, fullgraph=True))

    @functools.wraps(function)
    def run(*args: Any) -> Any:
        if not args[0].is_cuda:
            return function(*args)
        for tensor in filter(torch.is_tensor, args):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled()(*args)

    return run  # type: ignore[return-value]
