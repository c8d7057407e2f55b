"""What the rest of Bridge needs to know of a model's vision tower."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from bridge.models.hf_config import HfConfig

Frame = tuple[int, int]  # its height and width in rows of the processor's pixel values


class Vision(ABC):
    """A tower attends within each frame, so the frames of a micro-batch can be shared out among ranks."""

    token_ids: tuple[int, ...]  # the placeholders of images and, if the model takes them, of videos
    layers: int
    width: int
    smallest_frame: Frame
    row_shape: tuple[int, ...]  # of one row of pixel values
    extra_levels = 0  # further features, each added after one of the decoder's first layers
    has_axes = False  # or else a token's position is just its place
    separates_frames = True  # with text between those of a video

    def __init__(self, hf: HfConfig) -> None:
        self.hf = hf.section("vision_config")

    @abstractmethod
    def tokens(self, frame: Frame) -> int: ...

    @abstractmethod
    def patches(self, frame: Frame) -> int: ...

    def attended_pairs(self, frame: Frame) -> float:
        """Of a query and a key, over all layers."""
        return self.layers * self.patches(frame) ** 2

    def positions(self, inputs: np.ndarray, visuals: Sequence[Any]) -> np.ndarray:
        """A document's rotary positions on each axis, if `has_axes`."""
        raise NotImplementedError

    @abstractmethod
    def hf_inputs(self, inputs: np.ndarray, visuals: Sequence[Any]) -> dict[str, Any]:
        """What `transformers` takes beside `input_ids`."""
