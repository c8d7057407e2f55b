"""Where a run starts from: fresh weights, or a checkpoint that proves to be of the same run."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from bridge.data.sample import Corpus
from bridge.errors import BridgeError
from bridge.models.pretrained import Pretrained
from bridge.models.provider import Provider
from bridge.training.batches import Progress, last_iteration
from bridge.training.config import Config
from bridge.training.optimizer import MASTER
from bridge.training.schedule import Schedule
from bridge.weights.checkpoint import OPTIMIZER_PREFIX, read_manifest
from bridge.weights.files import as_bytes
from bridge.weights.lazy import Store, windows
from bridge.weights.megatron_files import find_iteration, iterations_in, read_megatron_files

_DATA, _WEIGHTS = "the training data", "the starting weights"
_COSMETIC = ("dtype", "torch_dtype", "transformers_version", "_name_or_path", "use_cache")


def _find_checkpoint(folder: Path, load: str | None) -> Path | None:
    """The newest in the run's own folder, or else the one that `checkpoint.load` names."""
    if own := iterations_in(folder):
        return own[max(own)]
    if not load or Path(load).expanduser().resolve() == folder.resolve():
        return None
    if not (checkpoint := find_iteration(Path(load).expanduser())):
        raise BridgeError(f"checkpoint.load={load} holds no checkpoint. Name a run's folder, or leave it unset.")
    return checkpoint


def _saved_training(checkpoint: Path) -> dict[str, Any]:
    if not (training := read_manifest(checkpoint).get("training")):
        raise BridgeError(
            f"{checkpoint} holds no training state of Bridge's. To start from its weights, pass it as "
            "--pretrained-checkpoint and leave checkpoint.load unset."
        )
    return training


def read_checkpoint(checkpoint: Path, model: Pretrained) -> tuple[Store, Store]:
    """Its weights, at the precision of the master copy, and all of its tensors."""
    tensors = read_megatron_files(checkpoint)
    weights = {key: tensors.get(MASTER + key, tensors[key]) for key in tensors if OPTIMIZER_PREFIX not in key}
    model.table.check_megatron(weights, checkpoint)
    return weights, tensors


def _digest(weights: Store, model: Pretrained) -> str:
    """Tells models of one shape apart by the first values of their tensors, whatever form they are stored in."""
    summary = hashlib.sha256()
    for key, shape in list(model.table.megatron_shapes.items())[:64]:
        window = next(windows(shape, 1024))
        weights[key].read(window, values := torch.empty(window.shape))
        summary.update(as_bytes(values))
    return summary.hexdigest()[:16]


def _identity(config: Config, model: Pretrained, corpus: Corpus, weights: str, progress: Progress) -> dict[str, Any]:
    """All that decides a run's result. The layout is not among it."""
    last = last_iteration(config.train, corpus, progress)
    schedule = dataclasses.asdict(Schedule.of(config, last))
    values = {f"model.hf_config.{k}": v for k, v in model.config.values.items() if k not in _COSMETIC}
    values |= {_WEIGHTS: weights, _DATA: corpus.fingerprint, "rng.seed": config.rng.seed}
    values |= {"train.global_batch_size": config.train.global_batch_size, "train.train_iters": last}
    values |= {f"optimizer.{k}": schedule.pop(k, v) for k, v in dataclasses.asdict(config.optimizer).items()}
    values |= {f"scheduler.{k}": v for k, v in schedule.items()}
    return json.loads(json.dumps(values))


def _differences(saved: dict[str, Any], present: dict[str, Any]) -> list[str]:
    return [
        key if key in (_DATA, _WEIGHTS) else f"{key} ({saved.get(key)} then, {present.get(key)} now)"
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
        weights = _digest(provider.starting_weights(), model) if provider.load_weights else "random"
    except BridgeError:
        if not saved:
            raise
        weights = saved["identity"][_WEIGHTS]  # a run no longer needs the weights that it started from
    if not saved:
        return Start(None, Progress(), _identity(config, model, corpus, weights, Progress()), [])
    progress = Progress(**saved["progress"])
    if saved["identity"][_DATA] != corpus.fingerprint:
        progress = dataclasses.replace(progress, samples=0, position=None)
    identity = _identity(config, model, corpus, weights, progress)
    changes = _differences(saved["identity"], identity)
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
