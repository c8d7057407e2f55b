"""Where a run starts from: fresh weights, or a checkpoint that proves to be of the same run."""

import contextlib
import dataclasses
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist

from bridge.data.cache import digest_of
from bridge.data.sample import Corpus
from bridge.errors import BridgeError
from bridge.models.layout import BALANCING, FREEZING, SPARSITY
from bridge.models.pipeline import Pipeline
from bridge.models.provider import Provider
from bridge.runtime import world
from bridge.section import leaves
from bridge.training.batches import Progress, last_iteration
from bridge.training.config import FP8, Config
from bridge.training.optimizer import MASTER
from bridge.training.run_folder import EXPORT
from bridge.training.schedule import Schedule
from bridge.weights.adapter import Adapter
from bridge.weights.checkpoint import OPTIMIZER_PREFIX, digest, read_manifest
from bridge.weights.lazy import Store
from bridge.weights.megatron_files import find_iteration, iterations_in, read_megatron_files

_DATA, WEIGHTS = "the training data", "the starting weights"
_SAME_FILES = "Give every node the same model and data."
_COSMETIC = ("dtype", "transformers_version", "_diffusers_version", "_name_or_path", "use_cache")


def _find_checkpoint(folder: Path, load: str | None) -> Path | None:
    """The newest in the run's own folder, or else the one that `checkpoint.load` names."""
    own, named = iterations_in(folder), Path(load).expanduser().resolve() if load else None
    if own and named and named.parent == folder.resolve() and named != own[max(own)].resolve():
        raise BridgeError(
            f"checkpoint.load={load} is not the newest checkpoint of {folder}. To go back to it, set checkpoint.save "
            "to a new folder; to go on, leave checkpoint.load unset."
        )
    if own:
        return own[max(own)]
    if any((folder / EXPORT).rglob("*config.json")):
        raise BridgeError(
            f"{folder} holds a finished run, but no checkpoint of it. Set checkpoint.save to a new folder."
        )
    if not named or named == folder.resolve():
        return None
    if not (checkpoint := find_iteration(named)):
        raise BridgeError(f"checkpoint.load={load} holds no checkpoint. Name a run's folder, or leave it unset.")
    return checkpoint


def _saved_training(checkpoint: Path) -> dict[str, Any]:
    if not (training := read_manifest(checkpoint).get("training")):
        raise BridgeError(
            f"{checkpoint} holds no training state of Bridge's. To start from its weights, pass it as "
            "--pretrained-checkpoint and leave checkpoint.load unset."
        )
    return training


def read_checkpoint(checkpoint: Path) -> tuple[Store, Store]:
    """Its weights, at the precision of the master copy, and all of its tensors."""
    tensors = read_megatron_files(checkpoint)
    return {key: tensors.get(MASTER + key, tensors[key]) for key in tensors if OPTIMIZER_PREFIX not in key}, tensors


def _identity(config: Config, provider: Provider, corpus: Corpus, weights: str, progress: Progress) -> dict[str, Any]:
    """All that decides a run's result. The layout is not among it."""
    last, hf = last_iteration(config.train, corpus, progress), provider.source.config.stored_as("")
    schedule = dataclasses.asdict(Schedule.of(config, last))
    values = {f"model.hf_config.{key}": value for key, value in leaves(hf) if not key.endswith(_COSMETIC)}
    values |= {f"model.{name}": getattr(config.model, name) for name in (*BALANCING, *FREEZING, *SPARSITY)}
    values |= {WEIGHTS: weights, _DATA: corpus.fingerprint, "rng.seed": config.rng.seed}
    values |= {"mixed_precision": FP8 if provider.uses_fp8 else str(provider.params_dtype).removeprefix("torch.")}
    values |= {"train.global_batch_size": config.train.global_batch_size, "train.train_iters": last}
    values |= {f"optimizer.{k}": schedule.pop(k, v) for k, v in dataclasses.asdict(config.optimizer).items()}
    values |= {f"scheduler.{k}": v for k, v in schedule.items()}
    values |= {f"peft.{k}": v for k, v in (dataclasses.asdict(config.peft) if config.peft else {}).items()}
    if isinstance(provider.source, Pipeline):
        values |= {f"diffusion.{k}": v for k, v in dataclasses.asdict(config.diffusion).items()}
        values |= {"the VAE's latents_mean and latents_std": provider.source.latent_statistics()}
    return json.loads(json.dumps(values))


def _goes_on_at(corpus: Corpus, progress: Progress) -> Progress:
    """Where changed data starts: at its beginning, unless it is a stream that is still the same where the run stood."""
    beginning = corpus.feed.position()
    if corpus.streamed and progress.position:
        with contextlib.suppress(BridgeError):
            corpus.feed.seek(progress.position)
            return progress
    return dataclasses.replace(progress, samples=0, position=beginning)


def _differences(saved: dict[str, Any], present: dict[str, Any]) -> list[str]:
    return [
        key if key in (_DATA, WEIGHTS) else f"{key} ({saved.get(key)} then, {present.get(key)} now)"
        for key in saved | present
        if saved.get(key) != present.get(key)
    ]


@dataclass(frozen=True)
class Start:
    checkpoint: Path | None
    progress: Progress
    identity: dict[str, Any]
    changes: list[str]

    @property
    def last_iteration(self) -> int:
        return self.identity["train.train_iters"]


def find_start(config: Config, provider: Provider, corpus: Corpus, folder: Path) -> Start:
    model = provider.source
    checkpoint = _find_checkpoint(folder, config.checkpoint.load)
    saved = _saved_training(checkpoint) if checkpoint else None
    try:
        weights = digest(provider.starting_weights(), model.table) if provider.load_weights else "random"
    except BridgeError:
        if not saved:
            raise
        weights = saved["identity"][WEIGHTS]  # a run no longer needs the weights that it started from
    if not saved:
        return Start(None, Progress(), _identity(config, provider, corpus, weights, Progress()), [])
    progress = Progress(**saved["progress"])
    if saved["identity"][_DATA] != corpus.fingerprint:
        progress = _goes_on_at(corpus, progress)
    identity = _identity(config, provider, corpus, weights, progress)
    changes = _differences(saved["identity"], identity)
    if late := [
        step for step in config.train.skip_iterations if step <= progress.iteration and step not in progress.skipped
    ]:
        raise BridgeError(
            f"train.skip_iterations has step {late[0]}, which {checkpoint} has already trained on. Go back to an "
            "earlier checkpoint with checkpoint.load and a new checkpoint.save."
        )
    if changes and not config.checkpoint.allow_changes:
        raise BridgeError(
            f"{checkpoint} is of a run that differs in: {'; '.join(changes)}. Set checkpoint.save to a new folder, "
            "or set checkpoint.allow_changes=true to go on from it with the change."
        )
    if identity["train.train_iters"] < progress.iteration:
        raise BridgeError(
            f"{checkpoint} is already past step {identity['train.train_iters']}. Raise train.train_iters."
        )
    return Start(checkpoint, progress, identity, changes)


def require_same_inputs(
    config: Config, provider: Provider, corpus: Corpus, start: Start, adapter: tuple[Adapter, Store] | None
) -> None:
    """Collective. A node may hold another copy of the data, of the model or of the adapter that it starts from."""
    inputs = _identity(config, provider, corpus, start.identity[WEIGHTS], start.progress)
    inputs["the validation data"] = corpus.validation_fingerprint
    if inputs.pop("peft.pretrained_adapter", None) and adapter:
        plan, factors = adapter
        inputs["the starting adapter"] = digest_of(digest(factors, plan.table), dataclasses.asdict(plan.settings))
    world.require_same(inputs, _SAME_FILES)


def open_starting_weights(provider: Provider, start: Start) -> Store:
    """Collective. One rank of each further node compares its copy with rank 0's."""
    weights, summary = world.first_rank_first(provider.starting_weights), start.identity[WEIGHTS]
    if provider.load_weights and dist.get_rank() > 0 and os.environ.get("LOCAL_RANK", "0") == "0":
        summary = digest(weights, provider.source.table)
    world.require_same({WEIGHTS: summary}, _SAME_FILES)
    return weights
