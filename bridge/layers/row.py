"""A row of packed documents, and this rank's share of it under context parallelism."""

import functools
from collections.abc import Sequence
from typing import Any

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

    def __init__(
        self,
        lengths: Sequence[int],
        cp_rank: int,
        cp_size: int,
        is_real: np.ndarray | None = None,  # for this rank's tokens: not padding
        rotary_positions: torch.Tensor | None = None,  # for them too, if those are not their places in their documents
    ) -> None:
        self.lengths, self.cp_rank, self.cp_size = np.asarray(lengths), cp_rank, cp_size
        self._is_real, self._rotary_positions = is_real, rotary_positions
        if cp_size > 1 and (self.lengths % (2 * cp_size)).any():
            raise BridgeError(f"Under CP={cp_size}, pad each sequence to a multiple of {2 * cp_size} tokens.")
        self.starts = self.lengths.cumsum() - self.lengths
        self._rotations: dict[Rotary, tuple[torch.Tensor, torch.Tensor]] = {}
        self._plans: dict[int | None, tuple[Segments, torch.Tensor | None]] = {}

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
    def documents(self) -> torch.Tensor:
        """The document of each of this rank's tokens. Padding is one more, after the last."""
        numbers = np.arange(len(self.lengths)).repeat(self.lengths // self.cp_size)
        return upload(torch.from_numpy(np.where(self._is_real is None or self._is_real, numbers, len(self.lengths))))

    @functools.cached_property
    def _gathered(self) -> np.ndarray:
        return np.concatenate([self.held_by(rank) for rank in range(self.cp_size)])

    @functools.cached_property
    def whole(self) -> tuple["Row", torch.Tensor, torch.Tensor]:
        """The row without CP, and the indices that lead to it from all ranks' tokens in rank order, and back."""
        orders = upload(torch.from_numpy(np.stack([self._gathered.argsort(), self._gathered])))
        return Row(self.lengths.tolist(), 0, 1), orders[0], orders[1]

    @functools.cached_property
    def _ring_steps(self) -> list[tuple[Segments, Any, Any]]:
        held, half, every = self.lengths // self.cp_size, self.lengths // (2 * self.cp_size), slice(None)
        starts = self.starts // self.cp_size
        early, late = upload(torch.from_numpy(np.stack([_ranges(starts, half), _ranges(starts + half, half)])))
        return [
            (Segments(held.tolist(), half.tolist(), causal=False), every, early),
            (Segments(held.tolist(), held.tolist()), every, every),
            (Segments(half.tolist(), held.tolist(), causal=False), late, every),
        ]

    def ring_step(self, source: int) -> tuple[Segments, Any, Any]:
        """Which of this rank's queries see which keys of another.

        All see the early chunks of a rank before it, and only its late chunks see those of a rank after it.
        """
        return self._ring_steps[1 + (source > self.cp_rank) - (source < self.cp_rank)]

    def attention_plan(self, block: int | None = None) -> tuple[Segments, torch.Tensor | None]:
        """Each run of queries attends from the start of its document, or of its block of that, up to its own end.

        Under CP, the index picks those keys from all ranks' keys, gathered in rank order.
        """
        if block not in self._plans:
            step, runs = block or int(self.lengths.max()), []
            for document, offset, size in zip(*(part.tolist() for part in self._chunks(self.cp_rank)), strict=True):
                for first in range(offset - offset % step, offset + size, step):
                    stop = min(first + step, offset + size)
                    runs.append((stop - max(first, offset), stop - first, document + first))
            queries, keys, starts = np.array(runs).T
            index = None
            if self.cp_size > 1:
                index = upload(torch.from_numpy(self._gathered.argsort()[_ranges(starts, keys)]))
            self._plans[block] = Segments(queries.tolist(), keys.tolist()), index
        return self._plans[block]

    def rotation(self, rotary: Rotary) -> tuple[torch.Tensor, torch.Tensor]:
        if rotary not in self._rotations:
            given = self._rotary_positions
            self._rotations[rotary] = rotary.cos_sin(self.positions if given is None else upload(given))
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
