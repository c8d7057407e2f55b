"""The share of a source that `dataset.validation_fraction` holds out. It is the same under every seed."""

import bisect

from bridge.data.order import shuffled
from bridge.data.sample import Samples
from bridge.errors import BridgeError


def held_out(size: int, fraction: float) -> Samples[int]:
    """One index from each of some even stretches: both parts keep the data's order, and need no table."""
    count = max(1, round(size * fraction)) if fraction else 0
    if count and count >= size:
        raise BridgeError(
            f"dataset.validation_fraction={fraction} leaves none of {size} samples to train on. Lower it."
        )

    def pick(stretch: int) -> int:
        start, stop = stretch * size // count, (stretch + 1) * size // count
        return start + shuffled(0, stop - start, f"held out {stretch}")

    return Samples(count, pick)


def split[T](samples: Samples[T], fraction: float) -> tuple[Samples[T], Samples[T]]:
    """Those to train on, and those that are held out."""
    held = held_out(size := len(samples), fraction)
    count = len(held)

    def kept(index: int) -> T:
        stretch = bisect.bisect_right(range(count), index, key=lambda each: (each + 1) * size // count - each - 1)
        return samples[index + stretch + (index + stretch >= held[stretch])]

    return Samples(size - count, kept), Samples(count, lambda index: samples[held[index]])
