"""What the data layer hands to the training loop for a video model."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

TEXT_LENGTH = 512  # the model pads every text to this many tokens
NOISE_LEVELS = (0.1, 0.3, 0.5, 0.7, 0.9)  # at each of which every validation clip is evaluated


@dataclass(frozen=True, slots=True)
class Clip:
    """A video's latent and its caption's embedding. Only a rank that trains on it reads it."""

    shape: tuple[int, int, int, int]  # of the latent: channels, frames, height, width
    text_length: int
    load: Callable[[], tuple[torch.Tensor, torch.Tensor]]  # the VAE's raw latent, and the text as [length, channels]
    origin: str  # where a user finds it, such as "part_0.parquet:12"
    draw: int = 0  # seeds its noise: its number among the run's samples, or among those for validation
    noise_level: float | None = None  # fixed for validation, and drawn otherwise
