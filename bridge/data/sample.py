"""What the data layer hands to the training loop."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

IGNORED = -100


@dataclass(frozen=True, slots=True)
class Sample:
    """One of the `train.global_batch_size` items of a step."""

    inputs: np.ndarray
    targets: np.ndarray  # targets[i] is predicted from inputs[: i + 1], or is IGNORED
    lengths: tuple[int, ...]  # the documents within it: attention and positions restart at each
    origin: str  # where a user finds it, such as "chat.jsonl:12"

    @classmethod
    def from_labels(cls, input_ids: Any, labels: Any, origin: str) -> "Sample":
        """From one document with unshifted labels, as `transformers` takes them."""
        inputs = np.asarray(input_ids, dtype=np.int64)
        targets = np.append(np.asarray(labels[1:], dtype=np.int64), IGNORED)
        return cls(inputs, targets, (len(inputs),), origin)


class Feed(Protocol):
    """Training samples in an order that depends on the data and the seed alone, epoch after epoch."""

    def take(self, count: int) -> list[Sample]:
        """The next `count` samples, running on into the next epoch."""

    def position(self) -> dict[str, Any]:
        """Where the feed stands, as a small JSON object."""

    def seek(self, position: dict[str, Any]) -> None:
        """Go to a position that this or an earlier process reported."""


@dataclass(frozen=True, slots=True)
class Corpus:
    """A run's data."""

    feed: Feed
    epoch_size: int | None  # samples in an epoch; None for a source without a known end
    validation: Sequence[Sample]
    fingerprint: str  # changes with the training samples, but not with where their files lie
    streamed: bool = False  # reading is costly, so one rank reads for all
