"""A row of packed documents, and this rank's share of it under context parallelism."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from megatron.core.packed_seq_params import PackedSeqParams

from bridge.errors import BridgeError
from bridge.layers.attention_kernels import Segments
from bridge.layers.rotary import Rotary
from bridge.runtime.device import upload


def _ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The concatenation of `range(start, start + length)`."""
    return np.arange(lengths.sum()) + np.repeat(starts - (lengths.cumsum() - lengths), lengths)


class Row:
    """Under CP each document is cut into 2 x CP chunks, and rank r holds the r-th from each end: equal causal work."""

    def __init__(self, lengths: Sequence[int], cp_rank: int, cp_size: int) -> None:
        self.lengths, self.cp_rank, self.cp_size = np.asarray(lengths), cp_rank, cp_size
        if cp_size > 1 and (self.lengths % (2 * cp_size)).any():
            raise BridgeError(f"Under CP={cp_size}, pad each sequence to a multiple of {2 * cp_size} tokens.")
        self.starts = self.lengths.cumsum() - self.lengths
        self._rotations: dict[Rotary, tuple[torch.Tensor, torch.Tensor]] = {}

    def _chunks(self, rank: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each chunk of a rank: where its document starts in the row, its own place in that, and its length."""
        if self.cp_size == 1:
            return self.starts, np.zeros_like(self.starts), self.lengths
        size = self.lengths // (2 * self.cp_size)
        return self.starts.repeat(2), np.outer(size, [rank, 2 * self.cp_size - 1 - rank]).ravel(), size.repeat(2)

    def held_by(self, rank: int) -> np.ndarray:
        """The places in the whole row of a rank's tokens."""
        document, offset, size = self._chunks(rank)
        return _ranges(document + offset, size)

    @functools.cached_property
    def positions(self) -> torch.Tensor:
        return upload(torch.from_numpy(_ranges(*self._chunks(self.cp_rank)[1:])))

    @functools.cached_property
    def segments(self) -> Segments:
        """Each chunk attends to its document, up to its own end."""
        _, offset, size = self._chunks(self.cp_rank)
        return Segments(size.tolist(), (offset + size).tolist())

    @functools.cached_property
    def key_index(self) -> torch.Tensor:
        """Picks the keys of `segments` from those of all ranks, gathered in rank order."""
        document, offset, size = self._chunks(self.cp_rank)
        gathered = np.concatenate([self.held_by(rank) for rank in range(self.cp_size)])
        return upload(torch.from_numpy(gathered.argsort()[_ranges(document, offset + size)]))

    def rotation(self, rotary: Rotary) -> tuple[torch.Tensor, torch.Tensor]:
        if rotary not in self._rotations:
            self._rotations[rotary] = rotary.cos_sin(self.positions)
        return self._rotations[rotary]

    def packed_seq_params(self) -> PackedSeqParams:
        bounds = upload(torch.tensor([0, *self.lengths.cumsum()], dtype=torch.int32))
        longest = int(self.lengths.max())
        params = PackedSeqParams("thd", bounds, bounds, bounds, bounds, longest, longest)
        params.row = self
        return params

    @classmethod
    def of(cls, params: PackedSeqParams, cp_rank: int, cp_size: int) -> "Row":
        """The row that `params` describes. Those that a user built cost one host sync, at the first layer."""
        if not hasattr(params, "row"):
            bounds = params.cu_seqlens_q if params.cu_seqlens_q_padded is None else params.cu_seqlens_q_padded
            params.row = cls([length for length in bounds.diff().tolist() if length], cp_rank, cp_size)
        return params.row
