"""Dealing a step's samples into micro-batches. Every rank works out the same deal from the lengths alone."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Packer:
    ranks: int  # along DP
    multiple: int  # of each rank's number of micro-batches
    max_tokens: float = math.inf
    max_samples: float = math.inf

    def deal(self, sizes: Sequence[int]) -> list[list[list[int]]]:
        """For each rank, its micro-batches as indices of samples. One is empty only if samples run out."""
        unit = self.ranks * self.multiple
        unpairable = sum(2 * size > self.max_tokens for size in sizes)
        needed = max(1, unpairable, sum(sizes) / self.max_tokens, len(sizes) / self.max_samples)
        while (rows := self._fill(sizes, count := math.ceil(needed / unit) * unit)) is None:
            needed = count * 1.02
        # Ranks take rows of like size at the same turn, in a snake that also evens out their totals.
        turns = [rows[start : start + self.ranks] for start in range(0, count, self.ranks)]
        return [[turn[-1 - rank if i % 2 else rank] for i, turn in enumerate(turns)] for rank in range(self.ranks)]

    def _fill(self, sizes: Sequence[int], count: int) -> list[list[int]] | None:
        """The longest sample first, into the lightest row. Returns the heaviest row first, or None if they overflow."""
        rows: list[list[int]] = [[] for _ in range(count)]
        loads = [(0, row) for row in range(count)]
        for sample in sorted(range(len(sizes)), key=lambda sample: -sizes[sample]):
            load, row = heapq.heappop(loads)
            if load and load + sizes[sample] > self.max_tokens:
                return None
            rows[row].append(sample)
            if len(rows[row]) < self.max_samples:
                heapq.heappush(loads, (load + sizes[sample], row))
        return sorted(map(sorted, rows), key=lambda row: -sum(sizes[sample] for sample in row))
