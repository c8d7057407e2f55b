"""Checkpoints to and from Hugging Face files: offline, a window at a time, or from the shards of a live model."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from bridge.errors import BridgeError, require_choice
from bridge.models.hub import ASSET_PATTERNS
from bridge.models.pretrained import Pretrained
from bridge.runtime import world
from bridge.weights.checkpoint import point_trackers_at, read_manifest, write_description
from bridge.weights.hf_files import WEIGHT_FILES, SafetensorsWriter, write_hf_files
from bridge.weights.lazy import Store
from bridge.weights.live import Gatherer, host_copies, model_shards, settle, write_shards
from bridge.weights.megatron_files import (
    STATE_TRACKER,
    TEXT_TRACKER,
    Record,
    find_iteration,
    iteration_name,
    write_metadata,
    write_store,
)
from bridge.weights.output import refuse_existing, staged, write_files
from bridge.weights.table import CARRIED_PREFIX, Table

HF_OUTPUT = (*(pattern.split("/")[0] for pattern in ASSET_PATTERNS), *WEIGHT_FILES.values())
MEGATRON_OUTPUT = (TEXT_TRACKER, STATE_TRACKER, iteration_name(0))
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_DTYPES |= {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def parse_dtype(dtype: str | torch.dtype | None) -> torch.dtype | None:
    if dtype is None:
        return None
    require_choice("The dtype", name := str(dtype).removeprefix("torch."), list(_DTYPES))
    return _DTYPES[name]


def _cast(store: Store, dtype: torch.dtype | None) -> Store:
    return {name: dataclasses.replace(tensor, dtype=dtype or tensor.dtype) for name, tensor in store.items()}


def refuse_run_folder(folder: Path) -> None:
    if any(path.name != iteration_name(0) for path in folder.glob("iter_*")):
        raise BridgeError(f"{folder} holds the checkpoints of a training run. Choose another folder for the output.")


def import_checkpoint(
    hf_model: str | Path, megatron_path: str | Path, dtype: str | torch.dtype | None = None, overwrite: bool = False
) -> None:
    output, dtype = Path(megatron_path).expanduser(), parse_dtype(dtype)
    refuse_existing(output, overwrite)
    refuse_run_folder(output)
    model = Pretrained.open(hf_model)
    hf = model.hf_weights()
    table = model.table.carrying({name: tensor.shape for name, tensor in hf.items()})
    store = table.to_megatron(hf, hf_model)
    # Tensors of several dtypes that share a key are stored in the widest.
    widened = {name: str(hf[name].dtype) for name, t in table.to_hf(store).items() if t.dtype != hf[name].dtype}
    with staged(output, overwrite, MEGATRON_OUTPUT) as folder:
        (iteration := folder / iteration_name(0)).mkdir()
        records = write_store(iteration, _cast(store, dtype), "Importing")
        _finish_import(iteration, records, table, model.assets(dtype), {} if dtype else {"hf_dtypes": widened})


def _finish_import(
    iteration: Path, records: list[Record], table: Table, assets: Mapping[str, bytes], manifest: Mapping[str, Any]
) -> None:
    write_metadata(iteration, records, table.megatron_shapes, table, 0)
    write_description(iteration, assets, manifest, 0)
    point_trackers_at(iteration)


def export_checkpoint(
    megatron_path: str | Path,
    hf_path: str | Path,
    model: Pretrained | None = None,
    dtype: str | torch.dtype | None = None,
    overwrite: bool = False,
) -> None:
    """`model` supplies the config and tokenizer, in place of the checkpoint's own."""
    output, dtype = Path(hf_path).expanduser(), parse_dtype(dtype)
    if not (iteration := find_iteration(Path(megatron_path).expanduser())):
        raise BridgeError(f"{megatron_path} holds no checkpoint. Name a run's folder, or one of its iter_* folders.")
    refuse_existing(output, overwrite)
    model = (model or Pretrained.open(iteration)).with_weights_of(iteration)
    store = model.weights()
    carried = {key.removeprefix(CARRIED_PREFIX): store[key].shape for key in store if key.startswith(CARRIED_PREFIX)}
    hf = model.table.carrying(carried).to_hf(store)
    for name, original in read_manifest(iteration).get("hf_dtypes", {}).items():
        hf[name].dtype = parse_dtype(original) or hf[name].dtype
    hf = _cast(hf, dtype)
    own_config = model.folder is not None and model.folder.parent == iteration
    with staged(output, overwrite, HF_OUTPUT) as folder:
        write_hf_files(folder, hf, "Exporting")
        write_files(folder, model.assets(dtype if own_config else max(hf.values(), key=lambda t: t.nbytes).dtype))


def live_hf_weights(chunks: Sequence[Any], model: Pretrained) -> tuple[Store, Iterator[tuple[str, torch.Tensor]]]:
    """What a live model's Hugging Face tensors are, and a stream of them. Every rank must read it to its end."""
    settle(chunks)
    gatherer = Gatherer(model_shards(chunks, model.table), model.table.megatron_shapes)
    view = model.table.to_hf(gatherer.store)
    return view, gatherer.stream(view)


def export_live(
    chunks: Sequence[Any], model: Pretrained, assets: Mapping[str, bytes], output: Path, overwrite: bool
) -> None:
    world.from_first_rank(lambda: refuse_existing(output, overwrite))
    view, tensors = live_hf_weights(chunks, model)

    def write() -> None:
        try:
            with staged(output, overwrite, HF_OUTPUT) as folder:
                writer = SafetensorsWriter(folder, view)
                for name, tensor in tensors:
                    writer.write(name, 0, tensor)
                write_files(folder, assets)
        finally:  # the others are waiting in the collectives
            _drain(tensors)

    if dist.get_rank() > 0:
        _drain(tensors)
    world.from_first_rank(write)


def save_live(
    chunks: Sequence[Any], model: Pretrained, assets: Mapping[str, bytes], output: Path, overwrite: bool
) -> None:
    """As `import_checkpoint` would write the same weights."""
    settle(chunks)
    with contextlib.ExitStack() as stage:

        def begin() -> Path:
            refuse_run_folder(output)
            return stage.enter_context(staged(output, overwrite, MEGATRON_OUTPUT)) / iteration_name(0)

        def commit(records: list[Record]) -> None:
            _finish_import(iteration, records, model.table, assets, {})
            stage.close()

        iteration = world.from_first_rank(begin)
        write_shards(iteration, host_copies(model_shards(chunks, model.table)), world.host_group(), commit)


def _drain(tensors: Iterator[Any]) -> None:
    for _ in tensors:
        pass
