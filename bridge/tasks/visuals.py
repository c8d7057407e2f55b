"""Sharing a micro-batch's frames out over a TP x CP group, so that each is encoded once."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch

from bridge.data.packing import Packer
from bridge.data.sample import Sample, Visual
from bridge.errors import BridgeError
from bridge.models.multimodal import VisualInputs
from bridge.models.vision import Frame, Vision
from bridge.runtime.device import upload


class PendingVisuals(NamedTuple):
    """`VisualInputs` on the host, with pixels that workers are still decoding."""

    pixels: list[Future[torch.Tensor]]
    frames: list[Frame]
    send_order: np.ndarray
    send_counts: list[int]
    receive_counts: list[int]
    places: np.ndarray
    is_visual: np.ndarray

    def uploaded(self) -> VisualInputs:
        pixels = torch.cat([upload(part.result()) for part in self.pixels])
        order, places, mask = (upload(torch.from_numpy(a)) for a in (self.send_order, self.places, self.is_visual))
        return VisualInputs(pixels, self.frames, order, self.send_counts, self.receive_counts, places, mask)


def frames_of(samples: Sequence[Sample]) -> list[Frame]:
    return [visual.grid[1:] for sample in samples for visual in sample.visuals for _ in range(visual.grid[0])]


def placeholders(sample: Sample, vision: Vision) -> np.ndarray:
    """Which of its tokens stand for features. As in `transformers`, none do in a sample with no image."""
    found = np.isin(sample.inputs, vision.token_ids) & bool(sample.visuals)
    if found.sum() != (needed := sum(map(vision.tokens, frames_of([sample])))):
        raise BridgeError(
            f"{sample.origin} has {found.sum()} placeholder tokens, but its images and videos make {needed} features. "
            "Check that the processor is this model's own."
        )
    return found


class VisualRouter:
    def __init__(self, vision: Vision, ranks: tuple[int, int], dtype: torch.dtype, workers: int | None) -> None:
        self.vision, (self.rank, self.size), self.dtype = vision, ranks, dtype
        self._decoders = ThreadPoolExecutor(max(1, 4 if workers is None else workers))

    def route(
        self, samples: Sequence[Sample], sources: np.ndarray, holders: np.ndarray, mine: np.ndarray
    ) -> PendingVisuals:
        """For each place in the whole row, `sources` is its token among the samples' and `holders` the rank to get its
        feature. `mine` lists the places of this rank's hidden states.
        """
        frames, vision = frames_of(samples), self.vision
        deal = Packer(self.size, 1).deal([vision.patches(frame) for frame in frames])
        encoders = np.zeros(len(frames), dtype=np.int64)
        for rank, (numbers,) in enumerate(deal):
            encoders[numbers] = rank
        is_visual = np.concatenate([*(placeholders(sample, vision) for sample in samples), [False]])[sources]
        # For each feature, in the row's order: who computes it, who needs it, and where.
        senders = encoders.repeat([vision.tokens(frame) for frame in frames])
        receivers, state = holders[is_visual], np.zeros(len(sources), dtype=np.int64)
        state[mine] = np.arange(len(mine))
        outgoing, incoming = receivers[senders == self.rank], senders[receivers == self.rank]
        places = state[is_visual][receivers == self.rank][incoming.argsort(kind="stable")]

        pixels, first = [], 0
        for visual in (visual for sample in samples for visual in sample.visuals):
            if (wanted := encoders[first : (first := first + visual.grid[0])] == self.rank).any():
                pixels.append(self._decoders.submit(self._decode, visual, wanted))
        blank = (int(np.prod(vision.smallest_frame)), *vision.row_shape)
        return PendingVisuals(
            pixels or [self._decoders.submit(torch.zeros, blank, dtype=self.dtype)],
            [frames[number] for number in deal[self.rank][0]] or [vision.smallest_frame],
            outgoing.argsort(kind="stable"),
            np.bincount(outgoing, minlength=self.size).tolist(),
            np.bincount(incoming, minlength=self.size).tolist(),
            places,
            is_visual[mine],
        )

    def _decode(self, visual: Visual, wanted: np.ndarray) -> torch.Tensor:
        frames = visual.pixels().to(self.dtype).unflatten(0, (len(wanted), -1))
        return (frames if wanted.all() else frames[torch.from_numpy(wanted)]).flatten(0, 1)
