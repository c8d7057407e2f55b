"""Video Sparse Attention (arXiv 2505.13389): a tile of queries attends only to the key tiles that score best with it.

Tensors are one video's [tokens, heads, channels] in raster order, or [tiles, slots, heads, channels] once tiled.
"""

import functools
import itertools
import math
from types import ModuleType
from typing import Any, NamedTuple

import torch

from bridge.errors import BridgeError
from bridge.layers import sparse_cpu
from bridge.layers.attention_kernels import Segments, attend
from bridge.layers.self_check import check_on_gpu
from bridge.layers.video_row import Grid
from bridge.runtime.device import upload

TILE_SIDE = 4


def sparse_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, gate: torch.Tensor | None, grid: Grid, sparsity: float
) -> torch.Tensor:
    """Attention over the tokens of the kept tiles, plus `gate` times attention over the means of all tiles."""
    (tokens, _, channels), kept = query.shape, _kept_tiles(grid, sparsity)
    if tokens != math.prod(grid):
        raise BridgeError(f"Sparse attention got {tokens} tokens for a grid of {grid}. Pass one whole video, unpadded.")
    tiling, scale = _tiling(grid, query.is_cuda), channels**-0.5
    tiled = [_Tile.apply(x, tiling) for x in (query, key, value)]
    query_means, key_means, value_means = (
        x.sum(1, dtype=torch.float32).transpose(0, 1) / tiling.lengths[:, None] for x in tiled
    )
    scores = (query_means * scale) @ key_means.mT
    if kept == len(tiling.lengths):
        inputs = query.contiguous(), key.contiguous(), value.contiguous()
        output = _Tile.apply(attend(*inputs, Segments([tokens], [tokens], causal=False), scale, None), tiling)
    else:
        if query.is_cuda:
            _check_gpu_kernel(query.dtype, channels, tiling.sources.shape[1])
        chosen = scores.detach().topk(kept, sorted=False).indices
        output = _FineAttention.apply(*tiled, chosen, tiling.lengths, _kernels(query))
    if gate is not None:
        coarse = (scores.softmax(-1) @ value_means).transpose(0, 1).to(output.dtype)
        output = output.addcmul(_Tile.apply(gate, tiling), coarse[:, None])
    return _Tile.apply(output, tiling, True)


def masked_reference(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, gate: torch.Tensor | None, grid: Grid, sparsity: float
) -> torch.Tensor:
    """The same as a dense product with a mask, in fp32 at least. It shares no indexing or kernel with the fast path."""
    precision, scale = torch.promote_types(query.dtype, torch.float32), query.shape[-1] ** -0.5
    q, k, v = (x.to(precision).transpose(0, 1) for x in (query, key, value))
    corners = torch.cartesian_prod(*(torch.arange(size, device=q.device) // TILE_SIDE for size in grid))
    tile_of = corners.unique(dim=0, return_inverse=True)[1]
    members = torch.nn.functional.one_hot(tile_of).T.to(precision)
    average = members / members.sum(1, keepdim=True)
    coarse_scores = (average @ q) @ (average @ k).mT * scale
    is_kept = coarse_scores.argsort(descending=True).argsort() < _kept_tiles(grid, sparsity)
    output = (q @ k.mT * scale).masked_fill(~is_kept[:, tile_of][:, :, tile_of], -torch.inf).softmax(-1) @ v
    if gate is not None:
        output = output + gate.transpose(0, 1) * (coarse_scores.softmax(-1) @ (average @ v))[:, tile_of]
    return output.transpose(0, 1).to(query.dtype)


def attended_pairs(grid: Grid, sparsity: float) -> float:
    """One head's pairs of a query and a key token, if the kept tiles are of average size."""
    return math.prod(grid) ** 2 * _kept_tiles(grid, sparsity) / _tile_count(grid)


def _tile_count(grid: Grid) -> int:
    return math.prod(math.ceil(size / TILE_SIDE) for size in grid)


def _kept_tiles(grid: Grid, sparsity: float) -> int:
    # Rounded first, since (1 - 0.7) * 10 is a little over 3.
    return max(1, math.ceil(round((1 - sparsity) * _tile_count(grid), 6)))


class _Tiling(NamedTuple):
    """Each tile has as many slots as the largest has tokens. Its own tokens come first, and zeros fill the rest."""

    lengths: torch.Tensor  # each tile's tokens
    sources: torch.Tensor  # [tiles, slots]: each slot's token
    places: torch.Tensor  # each token's slot
    padding: torch.Tensor  # the slots with no token

    def tile(self, tensor: torch.Tensor) -> torch.Tensor:
        rows = tensor.index_select(0, self.sources.flatten()).index_fill_(0, self.padding, 0)
        return rows.unflatten(0, self.sources.shape)

    def untile(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.flatten(0, 1).index_select(0, self.places)


@functools.lru_cache(maxsize=128)
@torch.inference_mode(False)  # training may reuse what sampling cached
def _tiling(grid: Grid, on_gpu: bool) -> _Tiling:
    tokens = torch.arange(math.prod(grid)).view(grid)
    spans = [[slice(start, start + TILE_SIDE) for start in range(0, size, TILE_SIDE)] for size in grid]
    tiles = [tokens[box].flatten() for box in itertools.product(*spans)]
    sources = torch.nn.utils.rnn.pad_sequence(tiles, batch_first=True, padding_value=-1)
    padding, places = sources.flatten().argsort().tensor_split([-tokens.numel()])
    tensors = (sources >= 0).sum(1, dtype=torch.int32), sources.clamp(min=0), places, padding
    return _Tiling(*(map(upload, tensors) if on_gpu else tensors))


class _Tile(torch.autograd.Function):
    """Tiling and going back are each other's gradient. Autograd's own would zero a tensor and add into it."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, tiling: _Tiling, back: bool = False) -> torch.Tensor:
        ctx.undo = tiling.tile if back else tiling.untile
        return tiling.untile(tensor) if back else tiling.tile(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return ctx.undo(gradient), None, None


class _FineAttention(torch.autograd.Function):
    """On tiled tensors. `chosen` is [heads, tiles, kept]: the key tiles of each query tile."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> torch.Tensor:
        query, key, value, chosen, lengths, ctx.kernels = arguments
        output, lse = ctx.kernels.forward(query, key, value, chosen, lengths)
        ctx.save_for_backward(query, key, value, output, lse, chosen, lengths)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return *ctx.kernels.backward(gradient, *ctx.saved_tensors), None, None, None


def _kernels(query: torch.Tensor) -> ModuleType:
    if query.is_cpu:
        return sparse_cpu
    import bridge.layers.sparse_kernel as sparse_kernel  # torch for CPU comes without Triton

    return sparse_kernel


@functools.cache
def _check_gpu_kernel(dtype: torch.dtype, channels: int, slots: int) -> None:
    # The choice is fixed, since rounding could change one made from scores. It leaves a key tile of each head unused.
    chosen = torch.tensor([[[0, 1], [2, 0], [1, 2], [2, 1]], [[3, 0], [0, 1], [1, 3], [0, 3]]])
    lengths = torch.tensor([slots, 1, math.ceil(slots * 0.6), slots], dtype=torch.int32)
    is_real = (torch.arange(slots) < lengths[:, None])[..., None, None]

    def kernel(*inputs: torch.Tensor) -> torch.Tensor:
        real, *indices = (x.to(inputs[0].device) for x in (is_real, chosen, lengths))
        return _FineAttention.apply(*(x * real for x in inputs), *indices, _kernels(real)) * real

    check_on_gpu("sparse attention", kernel, [(4, slots, 2, channels)] * 3, dtype)
