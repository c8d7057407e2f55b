"""Bridge's layers, offered to Megatron-Core as one backend."""

from typing import Any

import torch
from megatron.core.models.backends import LocalSpecProvider

from bridge.layers.attention import CoreAttention
from bridge.layers.experts import GroupedExperts
from bridge.layers.fusion import rms_norm, swiglu
from bridge.layers.linear import ColumnLinear, RowLinear
from bridge.layers.router import Router
from bridge.runtime.device import current_device


class RMSNorm(torch.nn.RMSNorm):
    def __init__(self, *, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps, device=current_device(), dtype=config.params_dtype)
        # Under SP each rank sees other tokens, and this has Megatron-Core sum their gradients.
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return rms_norm(inputs, self.weight, self.eps)  # type: ignore[arg-type]


class SwiGLU(torch.nn.Module):
    def __init__(self, *, config: Any) -> None:
        super().__init__()

    def forward(self, gate_and_up: torch.Tensor) -> torch.Tensor:
        return swiglu(gate_and_up)


class TorchBackend(LocalSpecProvider):
    def column_parallel_linear(self) -> type:
        return ColumnLinear

    def row_parallel_linear(self) -> type:
        return RowLinear

    def layer_norm(self, rms_norm: bool = True, for_qk: bool = False, has_residual: bool = False) -> type:
        return RMSNorm

    def core_attention(self) -> type:
        return CoreAttention

    def grouped_mlp_modules(self, moe_use_grouped_gemm: bool = True) -> type:
        return GroupedExperts

    def moe_router(self) -> type:
        return Router

    def activation_func(self) -> type:
        return SwiGLU
