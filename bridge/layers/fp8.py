"""Matrix products in FP8, with one scale for each tensor, taken from its present largest value."""

import functools
from typing import NamedTuple

import torch

from bridge.errors import BridgeError
from bridge.layers.fusion import fused

VALUES, GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2
_ALIGNMENT = 16  # that the kernel needs of the weight's sides, and of any axis that it sums over


class Quantised(NamedTuple):
    values: torch.Tensor
    scale: torch.Tensor

    def transposed(self) -> "Quantised":
        """With zeros after what were its rows, as the kernel sums over them."""
        return Quantised(
            _transpose(self.values.view(torch.uint8), -len(self.values) % _ALIGNMENT).view(self.values.dtype),
            self.scale,
        )


@fused
def _transpose(matrix: torch.Tensor, padding: int) -> torch.Tensor:
    return torch.nn.functional.pad(matrix.T, (0, padding)).contiguous()


@fused
def _quantise(matrix: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    largest = torch.finfo(dtype).max
    scale = matrix.abs().amax().float().clamp(min=1e-12) / largest
    return (matrix.float() / scale).clamp(-largest, largest).to(dtype), scale


def quantise(matrix: torch.Tensor, dtype: torch.dtype = VALUES) -> Quantised:
    return Quantised(*_quantise(matrix.detach().contiguous(), dtype))


def fits(weight: torch.Tensor) -> bool:
    return all(side % _ALIGNMENT == 0 for side in weight.shape)


def _product(left: Quantised, right: Quantised, dtype: torch.dtype) -> torch.Tensor:
    if left.values.is_cpu:  # the same numbers, for rehearsals: every FP8 value is a bf16 value
        return ((left.values.to(dtype) @ right.values.to(dtype).T) * (left.scale * right.scale)).to(dtype)
    return torch._scaled_mm(left.values, right.values.T, left.scale, right.scale, out_dtype=dtype)


def product(left: Quantised, right: Quantised, dtype: torch.dtype) -> torch.Tensor:
    """`left @ right.T`"""
    if left.values.is_cuda:
        _check_gpu_kernel()
    return _product(left, right, dtype)


@functools.cache
def _check_gpu_kernel() -> None:
    left, right = (torch.randn((50, size), generator=torch.Generator().manual_seed(size)).cuda() for size in (48, 32))
    found = _product(quantise(left, GRADIENTS).transposed(), quantise(right).transposed(), torch.bfloat16)
    if not (error := float((found - left.T @ right).norm() / found.float().norm())) < 0.1:
        raise BridgeError(f"FP8 products of torch {torch.__version__} are off by {error:.1e} on this GPU.")
