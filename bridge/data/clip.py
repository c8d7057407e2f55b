"""What the data layer hands to the training loop for a video model."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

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

    @classmethod
    def of(
        cls, latent: torch.Tensor, text: torch.Tensor, origin: str, draw: int = 0, noise_level: float | None = None
    ) -> "Clip":
        """From tensors at hand. It keeps arrays, which reach other ranks without shared memory."""
        channels, frames, height, width = latent.shape
        load = functools.partial(_tensors, latent.contiguous().numpy(), text.numpy())
        return cls((channels, frames, height, width), len(text), load, origin, draw, noise_level)


def _tensors(latent: np.ndarray, text: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.from_numpy(latent), torch.from_numpy(text)
