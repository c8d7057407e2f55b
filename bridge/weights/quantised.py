"""Block-scaled FP8 files, dequantised as they are read."""

import functools
from collections.abc import Sequence

import torch

from bridge.errors import BridgeError
from bridge.weights.lazy import WINDOW_BYTES, Box, LazyTensor, Store, windows

_SCALES = "_scale_inv"


def _read(values: LazyTensor, scales: LazyTensor, block: Sequence[int], box: Box, out: torch.Tensor) -> None:
    for window in windows(box.shape, WINDOW_BYTES // 4):
        place = window.moved(box.start)
        rows, columns = (torch.arange(place.start[axis], place.stop[axis]) // block[axis] for axis in (-2, -1))
        factors = scales.window(Box((*place.start[:-2], 0, 0), (*place.shape[:-2], *scales.shape[-2:])))
        out[window.slices].copy_((values.window(place) * factors[..., rows, :][..., columns]).bfloat16())


def dequantised(store: Store, block: Sequence[int]) -> Store:
    """Each tensor that has scales, times the scale of its block, in bf16. Blocks at the edges are partial."""
    result = {name: tensor for name, tensor in store.items() if name.removesuffix(_SCALES) == name}
    for name in store.keys() - result.keys():
        scales, values = store[name], store.get(name.removesuffix(_SCALES))
        if values is None or len(values.shape) < 2 or values.dtype != torch.float8_e4m3fn:
            raise BridgeError(f"{scales.origin} scales no FP8 matrix. Download or copy the model again.")
        blocks = (*values.shape[:-2], *(-(-size // step) for size, step in zip(values.shape[-2:], block, strict=True)))
        if scales.shape != blocks:
            raise BridgeError(f"{scales.origin} has shape {scales.shape}, but blocks of {block} imply {blocks}.")
        result[name.removesuffix(_SCALES)] = values.derived(
            functools.partial(_read, values, scales, block), torch.bfloat16
        )
    return result
