"""What a checkpoint holds beside its tensors: Bridge's manifest, and the files that Megatron's trainers look for."""

import dataclasses
import hashlib
import io
import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from bridge.errors import BridgeError
from bridge.weights.config_files import read_json, read_text
from bridge.weights.files import as_bytes
from bridge.weights.lazy import Box, Store, windows
from bridge.weights.megatron_files import STATE_TRACKER, TEXT_TRACKER, read_megatron_files
from bridge.weights.output import replace_file, write_files
from bridge.weights.table import CARRIED_PREFIX, Table

FORMAT_VERSION = 1
MANIFEST = "bridge.json"
ASSETS = "hf_assets"  # the Hugging Face config, tokenizer and generation config
OPTIMIZER_PREFIX = "optimizer."
MOMENT_PREFIX, AVERAGE_PREFIX = "optimizer.state.exp_avg.", "optimizer.state.ema."

# Megatron-Bridge reads these before it loads. Tensors are global, so any layout can start from them.
_RUN_CONFIG = b"""\
model: {tensor_model_parallel_size: 1, pipeline_model_parallel_size: 1}
checkpoint: {save_optim: false, save_rng: false, fully_parallel_save: false}
"""


def read_manifest(iteration: Path) -> dict[str, Any]:
    """Empty for a checkpoint that Megatron-Bridge or Megatron-LM wrote."""
    if not (iteration / MANIFEST).is_file():
        return {}
    manifest = read_json(iteration / MANIFEST)
    if manifest.get("format_version") != FORMAT_VERSION:
        raise BridgeError(
            f"{iteration} has format version {manifest.get('format_version')}, and this Bridge reads version "
            f"{FORMAT_VERSION}. Upgrade Bridge."
        )
    return manifest


def read_model_tensors(iteration: Path, averaged: bool = False) -> Store:
    store = read_megatron_files(iteration)
    weights = {key: tensor for key, tensor in store.items() if OPTIMIZER_PREFIX not in key}
    if not averaged:
        return weights
    if not (trained := [key for key in weights if AVERAGE_PREFIX + key in store]):
        raise BridgeError(f"{iteration} has no moving average, as its run did not set optimizer.ema_decay.")
    return weights | {
        key: dataclasses.replace(store[AVERAGE_PREFIX + key], dtype=weights[key].dtype) for key in trained
    }


def digest(weights: Store, table: Table) -> str:
    """Tells models of one shape apart by values from all over them, whatever form they are stored in."""
    summary, rules = hashlib.sha256(), [rule for rule in table.rules if CARRIED_PREFIX not in rule.key]
    for rule in rules[:: 1 + len(rules) // 2048]:
        place = tuple(index for index, _ in rule.stack)
        start, shape = next(windows(table.megatron_shapes[rule.key][len(place) :], 1024))
        summary.update(as_bytes(weights[rule.key].window(Box(place + start, (1,) * len(place) + shape))))
    return summary.hexdigest()[:16]


def declared_numbers(iteration: Path) -> dict[str, float]:
    """Those in the `model` section of the settings that Megatron-Bridge saves. The file is searched, never loaded."""
    settings = read_text(path) if (path := iteration / "run_config.yaml").is_file() else ""
    section = re.search(r"^model:\n((?: .*\n)*)", settings, re.MULTILINE)
    entries = re.findall(r"^  (\w+): (\d+(?:\.\d+)?(?:e[-+]\d+)?)$", section[1] if section else "", re.MULTILINE)
    return {name: float(value) for name, value in entries}


def check_padding(iteration: Path, store: Store, table: Table) -> None:
    """Rows past the config's vocabulary are dropped, so they must be another writer's padding and not added tokens."""
    if not (key := next((rule.key for rule in table.rules if rule.vocabulary), None)):
        return
    stored, size = store[key].shape[0], table.megatron_shapes[key][0]
    if stored == size:
        return
    is_rounded = any(size + -size % (unit * ranks) == stored for unit in (1, 64, 128) for ranks in range(1, 65))
    if not is_rounded or declared_numbers(iteration).get("vocab_size", 0) > size:  # which is before its padding
        raise BridgeError(
            f"{store[key].origin} has {stored} rows, which is not the config's vocabulary of {size} with padding. "
            "Use a config with the vocab_size that it was trained with."
        )
    logging.getLogger(__name__).warning(f"Took the last {stored - size} of {stored} vocabulary rows for padding.")


def write_description(
    folder: Path, assets: Mapping[str, bytes], manifest: Mapping[str, Any], iteration: int, samples: int = 0
) -> None:
    counts = {"step": iteration, "consumed_train_samples": samples, "skipped_train_samples": 0}
    counts |= {"consumed_valid_samples": 0, "floating_point_operations_so_far": 0}
    train_state = io.BytesIO()
    torch.save({name: torch.tensor(count) for name, count in counts.items()}, train_state)
    content = json.dumps({"format_version": FORMAT_VERSION, "iteration": iteration, **manifest}, indent=2).encode()
    write_files(folder, {MANIFEST: content, "run_config.yaml": _RUN_CONFIG, "train_state.pt": train_state.getvalue()})
    write_files(folder / ASSETS, assets)


def point_trackers_at(iteration: Path) -> None:
    replace_file(iteration.parent / STATE_TRACKER, (iteration / "train_state.pt").read_bytes())
    replace_file(iteration.parent / TEXT_TRACKER, str(read_manifest(iteration)["iteration"]).encode())
