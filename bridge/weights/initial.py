"""Weights to train from scratch. Each value depends on the seed and on its place alone, so on no layout."""

import functools
import hashlib
from collections.abc import Mapping

import torch

from bridge.weights.lazy import Box, LazyTensor, Piece, Shape, Store

_BLOCK_ROWS = 256


def _constant(value: float, box: Box, out: torch.Tensor) -> None:
    out.fill_(value)


def _normal(identity: str, shape: Shape, std: float, box: Box, out: torch.Tensor) -> None:
    seed = int.from_bytes(hashlib.sha256(identity.encode()).digest()[:7])
    generator = torch.Generator(out.device).manual_seed(seed)
    out.copy_(torch.empty(shape, device=out.device).normal_(0, std, generator=generator)[box.slices])


def initial_weights(shapes: Mapping[str, Shape], seed: int, std: float) -> Store:
    """As `transformers` starts a model: normal matrices, unit norms and zero biases."""
    store = {}
    for name, shape in shapes.items():
        if len(shape) == 1:
            pieces = [Piece(Box.whole(shape), functools.partial(_constant, 0.0 if name.endswith("bias") else 1.0))]
        else:
            starts = [(row, *(0,) * (len(shape) - 1)) for row in range(0, shape[0], _BLOCK_ROWS)]
            boxes = [Box(start, (min(_BLOCK_ROWS, shape[0] - start[0]), *shape[1:])) for start in starts]
            pieces = [Piece(b, functools.partial(_normal, f"{seed} {name} {b.start}", b.shape, std)) for b in boxes]
        store[name] = LazyTensor(shape, torch.float32, name, pieces)
    return store
