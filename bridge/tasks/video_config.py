"""The `diffusion` and `sampling` sections of a run's config. Importing this loads no torch."""

import math
from dataclasses import dataclass

from bridge.errors import BridgeError, require_at_least, require_choice
from bridge.section import Section


@dataclass(slots=True)
class DiffusionConfig(Section):
    timestep_sampling: str = "logit_normal"  # or uniform
    logit_mean: float = 0.0
    logit_std: float = 1.0
    flow_shift: float = 3.0  # above 1, more samples get high noise
    text_dropout: float = 0.1  # the share of samples whose caption is zeroed

    def check(self) -> None:
        require_choice("diffusion.timestep_sampling", self.timestep_sampling, ("logit_normal", "uniform"))
        require_at_least(1e-3, {"diffusion.flow_shift": self.flow_shift, "diffusion.logit_std": self.logit_std})
        if not (0 <= self.text_dropout <= 1 and math.isfinite(self.logit_mean)):
            raise BridgeError("diffusion.text_dropout must be from 0 to 1, and diffusion.logit_mean finite.")
        if self.timestep_sampling == "uniform" and (self.logit_mean, self.logit_std) != (0, 1):
            raise BridgeError("diffusion.logit_mean and logit_std have no effect on uniform timesteps. Remove them.")


@dataclass(slots=True)
class SamplingConfig(Section):
    """Of `bridge generate`, and of the videos for `logger.sample_prompts`."""

    height: int = 480
    width: int = 832
    num_frames: int = 81
    fps: int = 16
    num_inference_steps: int = 50
    guidance_scale: float = 5.0  # 1 for no guidance
    negative_prompt: str | None = None  # by default a zeroed caption, as text dropout trains
    flow_shift: float | None = None  # by default that of the pipeline's scheduler

    def check(self) -> None:
        names = ("height", "width", "num_frames", "fps", "num_inference_steps", "guidance_scale")
        require_at_least(1, {f"sampling.{name}": getattr(self, name) for name in names})
        require_at_least(1e-3, {"sampling.flow_shift": self.flow_shift})
        if self.guidance_scale == 1 and self.negative_prompt is not None:
            raise BridgeError("sampling.negative_prompt needs a sampling.guidance_scale above 1.")
