"""Sampling videos for prompts, from the live shards on any layout."""

import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from tqdm import tqdm

from bridge.data.clip import Clip
from bridge.data.mp4 import write_mp4
from bridge.errors import BridgeError, needing
from bridge.models.pipeline import Pipeline
from bridge.runtime import world
from bridge.runtime.device import current_device
from bridge.tasks.flow_matching import Draw, FlowMatching, to_patches
from bridge.tasks.video_config import SamplingConfig
from bridge.training.passes import MicroBatch, Passes


class _Denoising(FlowMatching):
    """Its clips are noisy already."""

    def noised(self, latent: torch.Tensor, draw: Draw) -> tuple[torch.Tensor, torch.Tensor]:
        return latent, latent


class VideoSampler:
    """Collective. Make it before the model is built, so that the text encoder has the device to itself."""

    must_stop: Callable[[], bool] = bool

    def __init__(self, pipeline: Pipeline, prompts: Sequence[str], settings: SamplingConfig, seed: int) -> None:
        with needing("video"):
            import av  # noqa: F401  (so that its absence shows now, and not after the sampling)
            from diffusers import UniPCMultistepScheduler

        self.settings, self.seed, self._codec = settings, seed, pipeline.codec()
        scheduler = json.loads(pipeline.assets().get("scheduler/scheduler_config.json", b"{}"))
        shift = settings.flow_shift or scheduler.get("shift") or scheduler.get("flow_shift") or 3.0
        self._scheduler = UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=shift
        )
        self.shape, texts = world.from_first_rank(lambda: (self._latent_shape(pipeline), self._encode(prompts)))
        self.texts, self.negative = texts[:-1], texts[-1]

    def _latent_shape(self, pipeline: Pipeline) -> tuple[int, int, int, int]:
        settings, (time, space, _), patch = self.settings, self._codec.stride, pipeline.config["patch_size"]
        for name, unit in (("height", space * patch[1]), ("width", space * patch[2])):
            if getattr(settings, name) % unit:
                raise BridgeError(f"sampling.{name} must be a multiple of {unit}, not {getattr(settings, name)}.")
        if (settings.num_frames - 1 + time) % (time * patch[0]):
            raise BridgeError(f"sampling.num_frames must be 1 more than a multiple of {time}, such as {4 * time + 1}.")
        frames = (settings.num_frames - 1) // time + 1
        return pipeline.config["in_channels"], frames, settings.height // space, settings.width // space

    def _encode(self, prompts: Sequence[str]) -> list[torch.Tensor]:
        *texts, negative = self._codec.encode_texts([*prompts, self.settings.negative_prompt or ""])
        self._codec.release()
        return [*texts, negative[:0] if self.settings.negative_prompt is None else negative]

    def write(self, passes: Passes, number: int, path: Path) -> None:
        latent = self.sample(passes, number)

        def decode() -> None:
            if not latent.isfinite().all():
                raise BridgeError("The model's output is not finite, so there is no video.")
            try:
                write_mp4(path, self._codec.decode(latent), self.settings.fps)
            except torch.OutOfMemoryError:
                raise BridgeError("Decoding ran out of memory. Lower sampling.height, width or num_frames.") from None
            finally:
                self._codec.release()

        world.from_first_rank(decode)

    def sample(self, passes: Passes, number: int) -> torch.Tensor:
        """The raw latent for one of the prompts. It starts from the noise that `diffusers` draws for this seed."""
        task, scale = _Denoising(passes.provider), self.settings.guidance_scale
        texts = [self.texts[number], self.negative][: 1 + (scale > 1)]
        latent = torch.randn((1, *self.shape), generator=torch.Generator().manual_seed(self.seed))
        self._scheduler.set_timesteps(self.settings.num_inference_steps)
        self._scheduler.set_begin_index(0)
        for timestep in tqdm(self._scheduler.timesteps, "Sampling", leave=False, disable=dist.get_rank() > 0 or None):
            if any(world.gather(self.must_stop())):
                raise BridgeError("Sampling was stopped.")
            clips = [Clip.of(latent[0], text, "a prompt", 0, float(timestep) / 1000) for text in texts]
            velocities = _velocities(passes, task, clips)
            guided = velocities[-1].lerp(velocities[0], scale)
            latent = self._scheduler.step(guided[None], timestep, latent).prev_sample
        return latent[0] * task.std + task.mean


def _velocities(passes: Passes, task: FlowMatching, clips: Sequence[Clip]) -> torch.Tensor:
    """Of clips of one shape, on every rank."""
    size, elements = task.size(clips[0]), math.prod(clips[0].shape)
    rows = torch.zeros((len(clips) * size, elements // size), device=current_device())

    def forward(chunk: Any, micro_batch: MicroBatch) -> torch.Tensor:
        members, batch = micro_batch
        output = task.run(chunk, batch)
        if output.ndim == 2 and batch.real and parallel_state.get_tensor_model_parallel_rank() == 0:
            places = torch.cat([torch.arange(member * size, (member + 1) * size) for member in members])
            rows[places[batch.row.attended.start :][: batch.real]] = output[: batch.real].float()
        return output

    passes.run(passes.deal(clips, task), forward, training=False)
    dist.all_reduce(rows)
    order = to_patches(torch.arange(elements).view(clips[0].shape), task.patch).flatten()
    return (
        torch.empty(len(clips), elements)
        .index_copy_(1, order, rows.view(len(clips), -1).cpu())
        .view(-1, *clips[0].shape)
    )
