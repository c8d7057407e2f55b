"""Each expert's weight gradient, added straight into its fp32 total. torch's grouped product cannot add."""

import torch
import triton
import triton.language as tl


@triton.jit
def _kernel(
    total: tl.tensor,
    gradient: tl.tensor,
    inputs: tl.tensor,
    ends: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    tile: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    expert = tl.program_id(2).to(tl.int64)
    first = tl.load(ends + expert - 1, mask=expert > 0, other=0).to(tl.int64)
    count = (tl.load(ends + expert) - first).to(tl.int32)
    if count > 0:
        columns, rows = tl.program_id(0) * tile + tl.arange(0, tile), tl.program_id(1) * tile + tl.arange(0, tile)
        tokens = tl.arange(0, depth)[:, None]
        left = gradient + (first + tokens) * height + rows[None, :]
        right = inputs + (first + tokens) * width + columns[None, :]
        product = tl.zeros((tile, tile), tl.float32)
        for done in range(0, count, depth):
            theirs = tl.load(left, mask=(tokens < count - done) & (rows[None, :] < height), other=0)
            seen = tl.load(right, mask=(tokens < count - done) & (columns[None, :] < width), other=0)
            product = tl.dot(tl.trans(theirs), seen, product)
            left += depth * height
            right += depth * width
        places = total + (expert * height + rows[:, None]) * width + columns[None, :]
        inside = (rows[:, None] < height) & (columns[None, :] < width)
        tl.store(places, tl.load(places, mask=inside) + product, mask=inside)


def add_expert_gradients(total: torch.Tensor, gradient: torch.Tensor, inputs: torch.Tensor, ends: torch.Tensor) -> None:
    """All are contiguous, and `total` is [expert, out, in]."""
    (experts, height, width), tile = total.shape, 128
    grid = (triton.cdiv(width, tile), triton.cdiv(height, tile), experts)
    _kernel[grid](
        total, gradient, inputs, ends, height, width, tile, 64, num_warps=8, num_stages=3, enable_fp_fusion=True
    )
