"""The entry points for training."""

import dataclasses
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bridge.errors import BridgeError
from bridge.models.families import launch_with_families
from bridge.models.hub import is_hub_id
from bridge.models.transformer_engine_checks import check_machine, check_packages
from bridge.runtime.launch import world_size
from bridge.runtime.megatron import import_quietly
from bridge.training.checks import check_config, check_fit
from bridge.training.config import Config
from bridge.training.inputs import describe_model
from bridge.training.overrides import normalised
from bridge.training.run_folder import starting
from bridge.weights import peft_files


def pretrain(config: Config, nproc: int | None = None, task: Callable[[Any], Any] | None = None) -> Path:
    """Train to the end, and return the run's folder.

    Runs in this process, which may be one rank of many, or else on `nproc` new ranks. `task` makes a `Task` from the
    model's provider. A run that is told to stop early saves, and raises `Preempted`.
    """
    config = resolved(config)
    with starting(config.checkpoint.save):
        check_config(config, world_size(nproc))
        config.dataset.check()
        check_machine(config.model)
        job = functools.partial(_train, config, task, time.time())
        return launch_with_families(job, nproc, config.dist.distributed_timeout_minutes)


def resolved(config: Config) -> Config:
    """A checked copy. A `peft` adapter may be named as the checkpoint to start from."""
    config = normalised(config)
    path = config.checkpoint.pretrained_checkpoint
    if path and (Path(path).expanduser() / peft_files.CONFIG).is_file():
        if not config.peft or config.peft.pretrained_adapter:
            raise BridgeError(f"{path} is an adapter. To train it on, use the `lora` recipe, and name it only once.")
        config.peft.pretrained_adapter, config.checkpoint.pretrained_checkpoint = path, None
    return config


def finetune(config: Config, nproc: int | None = None, task: Callable[[Any], Any] | None = None) -> Path:
    """The same loop as `pretrain`, but never from random weights."""
    if not (config.model.load_weights or config.checkpoint.pretrained_checkpoint):
        raise BridgeError(
            "A fine-tune needs weights to start from. Set model.load_weights=true or checkpoint.pretrained_checkpoint, "
            "or use `pretrain` to train from scratch."
        )
    return pretrain(config, nproc, task)


def check_without_data(config: Config, ranks: int | None) -> None:
    check_config(config, ranks)
    dataset = config.dataset
    is_named = dataset.path or dataset.blend or dataset.type == "mock"
    (dataset if is_named else dataclasses.replace(dataset, path="to come")).check()


def check_offline(config: Config, nproc: int | None = None) -> None:
    """All that can be checked with no download: the settings, and a local model against the layout."""
    check_without_data(config := resolved(config), nproc)
    if (path := config.model.hf_path or config.checkpoint.pretrained_checkpoint) and not is_hub_id(path):
        check_fit(config, describe_model(config))
    check_packages(config.model)  # but not the GPU, which a login node lacks


def _train(*arguments: Any) -> Path:
    import_quietly()
    from bridge.training.setup import train

    return train(*arguments)
