"""Sampling a video from a checkpoint or a pipeline."""

import dataclasses
import functools
import warnings
from pathlib import Path

from bridge.errors import BridgeError
from bridge.models.families import launch_with_families
from bridge.models.pipeline import Pipeline
from bridge.models.pretrained import Pretrained
from bridge.runtime import world
from bridge.runtime.launch import world_size
from bridge.runtime.megatron import import_quietly
from bridge.training.checks import check_config, refuse_keys
from bridge.training.config import Config
from bridge.training.overrides import normalised

_KEYS = ("sampling.", "model.", "rng.", "dist.", "mixed_precision", "train.micro_batch_size")


def generate(
    config: Config,
    prompt: str,
    output: Path,
    *,
    pipeline: str | None = None,
    averaged: bool = False,
    overwrite: bool = False,
    nproc: int | None = None,
) -> None:
    """From `model.hf_path`. `pipeline` has the VAE, the text encoder and a LoRA run's base, if those have moved."""
    config = normalised(config)
    refuse_keys(config, lambda key: not key.startswith(_KEYS), "on sampling")
    check_config(config, world_size(nproc))
    if config.model.vsa_decay_rate:
        raise BridgeError("A ramp has no effect on sampling. Set model.vsa_sparsity alone.")
    if output.suffix.lower() != ".mp4":
        raise BridgeError(f"{output} should end in .mp4.")
    if output.is_dir() or (output.exists() and not overwrite):
        raise BridgeError(f"{output} exists. Choose another --output, or pass --overwrite.")
    job = functools.partial(_generate, config, prompt, output, pipeline, averaged)
    launch_with_families(job, nproc, config.dist.distributed_timeout_minutes)


def _open(config: Config, pipeline: str | None, averaged: bool) -> Pipeline:
    model = Pretrained.open(str(config.model.hf_path), config.model.hf_config)
    if not isinstance(model, Pipeline):
        raise BridgeError(f"{model.path} is a language model, and `bridge generate` makes only videos.")
    origin = Pretrained.open(pipeline).reference() if pipeline else model.origin
    return dataclasses.replace(model, origin=origin, base=pipeline, is_averaged=averaged)


def _generate(config: Config, prompt: str, output: Path, pipeline: str | None, averaged: bool) -> None:
    import_quietly()
    from bridge.training.engine import provider_for
    from bridge.training.passes import Passes
    from bridge.training.videos import VideoSampler

    with warnings.catch_warnings(action="ignore"):
        model = world.first_rank_first(lambda: _open(config, pipeline, averaged))
        provider = provider_for(config, model)
        if provider.vsa_sparsity is None:
            provider.vsa_sparsity = model.vsa_sparsity
        provider.initialize_model_parallel()
        weights = world.first_rank_first(provider.starting_weights)
        sampler = VideoSampler(model, [prompt], config.sampling, config.rng.seed)
        chunks = provider.provide_distributed_model(wrap_with_ddp=False, weights=weights)
        sampler.write(Passes(config, provider, chunks), 0, output)
