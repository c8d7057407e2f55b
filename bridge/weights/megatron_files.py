"""Megatron's `torch_dist` checkpoints, read and written without a model or a process group.

An iteration's folder holds `.distcp` files of concatenated `torch.save` archives, one for each chunk of a global
tensor, and `.metadata`, a pickle that says where each chunk lies.
"""

import copyreg
import functools
import json
import pickle
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from bridge.errors import BridgeError
from bridge.limits import METADATA_BYTES, require_within
from bridge.weights.config_files import refuse_lfs_pointer
from bridge.weights.files import THREADS, FileTensor, byte_progress, in_threads, index_archive, scratch, start_writeback
from bridge.weights.hf_files import file_in
from bridge.weights.lazy import WINDOW_BYTES, Box, LazyTensor, Piece, Shape, Store, windows
from bridge.weights.table import Table

TEXT_TRACKER = "latest_checkpointed_iteration.txt"
STATE_TRACKER = "latest_train_state.pt"


def iteration_name(iteration: int) -> str:
    return f"iter_{iteration:07}"


def iterations_in(folder: Path) -> dict[int, Path]:
    """The complete checkpoints of a run, oldest first."""
    paths = [path.parent for path in folder.glob("iter_*/.metadata") if re.fullmatch(r"iter_\d+", path.parent.name)]
    return dict(sorted((int(path.name.removeprefix("iter_")), path) for path in paths))


def find_iteration(folder: Path) -> Path | None:
    """The checkpoint that `folder` is, or the one that its tracker names; None if it is no Megatron checkpoint."""
    if (folder / ".metadata").is_file():
        return folder
    if not (tracker := folder / TEXT_TRACKER).is_file():
        return next(reversed(iterations_in(folder).values()), None)
    with tracker.open(encoding="utf-8-sig", errors="replace") as file:
        text = file.read(64).strip()
    if text != "release" and not text.isdecimal():
        raise BridgeError(f"{tracker} should hold an iteration's number or `release`, not {text[:40]!r}.")
    iteration = folder / (text if text == "release" else iteration_name(int(text)))
    if not (iteration / ".metadata").is_file():
        raise BridgeError(
            f"{tracker} points to {iteration}, which is not a complete torch_dist checkpoint. "
            "Name another iteration's folder, or have Megatron save this one with `--ckpt-format torch_dist`."
        )
    return iteration


class _Inert:
    """Stands for any class that the metadata names, and only keeps the state that it is given."""

    state: Any = None

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype)):
            return vars(torch)[name]
        if re.match(r"(torch\.distributed|torch\.serialization|megatron|pathlib)\b", module):
            return _Inert
        raise pickle.UnpicklingError(f"it names {module}.{name}, and loading that could run code")


def read_megatron_files(folder: Path) -> Store:
    """Every tensor of one iteration."""
    index = folder / ".metadata"
    refuse_lfs_pointer(index)
    try:
        require_within(METADATA_BYTES, "bytes", index.stat().st_size)
        with index.open("rb") as file:
            metadata = _MetadataUnpickler(file).load().state
        places = {
            (where.state["fqn"], tuple(where.state.get("offset") or ())): (
                place.state["relative_path"],
                place.state["offset"],
                place.state["length"],
            )
            for where, place in metadata["storage_data"].items()
        }
        tensors = {key: entry.state for key, entry in metadata["state_dict_metadata"].items() if entry.state}
    except Exception as error:  # a damaged pickle can fail in any way, and claim more memory than there is
        cause = str(error) or type(error).__name__
        raise BridgeError(f"{index} is not the metadata of a torch_dist checkpoint: {cause}.") from None
    paths = {name: file_in(folder, name, index) for name in {place[0] for place in places.values()}}
    sizes = {name: path.stat().st_size for name, path in paths.items()}
    for (key, _), (name, offset, length) in places.items():
        if offset + length > sizes[name]:
            raise BridgeError(f"{paths[name]} is truncated: it ends before {key} does. Copy it again.")
    store: Store = {}
    for key, entry in tensors.items():
        pieces = []
        for chunk in entry["chunks"]:
            box = Box(tuple(chunk.state["offsets"]), tuple(chunk.state["sizes"]))
            name, offset, length = places[key, box.start]
            pieces.append(Piece(box, _Chunk(paths[name], offset, length, box).read))
        store[key] = LazyTensor(tuple(entry["size"]), entry["properties"].state[0], f"{key} in {folder}", pieces)
    return store


class _Chunk:
    def __init__(self, path: Path, offset: int, length: int, box: Box) -> None:
        self.path, self.offset, self.length, self.box = path, offset, length, box

    @functools.cached_property
    def _stored(self) -> FileTensor:
        tensor = index_archive(self.path, self.offset, self.length)
        if not torch.is_tensor(tensor) or tensor.numel() != self.box.numel:
            raise BridgeError(f"{self.path} does not hold what .metadata says. They are of different checkpoints.")
        return FileTensor.of_archive(self.path, self.offset, tensor.view(self.box.shape))

    def read(self, box: Box, out: torch.Tensor) -> None:
        self._stored.read(box, out)


class Record(NamedTuple):
    """Where one chunk, or one object if `box` is None, was written."""

    key: str
    box: Box | None
    dtype: torch.dtype | None
    file: str
    offset: int
    length: int


def write_chunks(path: Path, chunks: Iterable[tuple[str, Box | None, Any]]) -> list[Record]:
    """Each tensor must be alone in its storage, as `torch.save` writes all of that."""
    records = []
    with path.open("wb") as file:
        for key, box, value in chunks:
            offset = file.tell()
            try:
                torch.save(value, file)
            except RuntimeError as error:  # torch's writer buries a full disk under its own complaint
                raise error.__context__ or error from None
            records.append(Record(key, box, box and value.dtype, path.name, offset, file.tell() - offset))
            start_writeback(file)
    return records


def write_store(folder: Path, store: Store, label: str | None = None) -> list[Record]:
    """Stream whole tensors into a file for each thread."""
    pending = iter(
        [
            (key, box)
            for key, tensor in store.items()
            for box in windows(tensor.shape, WINDOW_BYTES // tensor.dtype.itemsize)
        ]
    )
    with byte_progress(label, [tensor.nbytes for tensor in store.values()]) as advance:

        def chunks() -> Iterator[tuple[str, Box, torch.Tensor]]:
            for key, box in pending:
                buffer = scratch("write", box.shape, store[key].dtype)
                store[key].read(box, buffer)
                yield key, box, buffer
                advance(buffer.nbytes)

        files = in_threads(lambda thread: write_chunks(folder / f"__0_{thread}.distcp", chunks()), range(THREADS))
    return [record for records in files for record in records]


def _objects(table: Table, iteration: int) -> Iterator[tuple[str, None, Any]]:
    """The entries beside the tensors that Megatron's loader asks for."""
    for module, stack in table.stateful:
        index, count = (".".join(map(str, numbers)) for numbers in zip(*(stack or [(0, 1)]), strict=True))
        yield f"{module}._extra_state/shard_{index}_{count}", None, [torch.empty(0, dtype=torch.uint8)]
    content = {"singleton_local_shards": False, "chained_optim_avoid_prefix": True}
    common = {"checkpoint_version": 3.1, "iteration": iteration, "content_metadata": content}
    yield "common_state/shard_0_1", None, [common]


class _MetadataPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value).__name__ != "TensorProperties":
            return NotImplemented
        # Newer torch adds a sixth field, which torch 2.11 cannot read.
        return copyreg.__newobj__, (type(value),), value.__getstate__()[:5]  # type: ignore[attr-defined]


def write_metadata(
    folder: Path, records: Sequence[Record], shapes: Mapping[str, Shape], table: Table, iteration: int
) -> None:
    from torch.distributed.checkpoint import metadata as dcp
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    entries: dict[str, Any] = {}
    places = {}
    objects = write_chunks(folder / f"__0_{THREADS}.distcp", _objects(table, iteration))
    for key, box, dtype, *place in [*records, *objects]:
        if box is None or dtype is None:
            entries[key], index = dcp.BytesStorageMetadata(), dcp.MetadataIndex(key)
        else:
            if key not in entries:
                entries[key] = dcp.TensorStorageMetadata(dcp.TensorProperties(dtype), torch.Size(shapes[key]), [])
            index = dcp.MetadataIndex(key, box.start, len(entries[key].chunks))
            entries[key].chunks.append(dcp.ChunkStorageMetadata(torch.Size(box.start), torch.Size(box.shape)))
        places[index] = _StorageInfo(*place)  # type: ignore[arg-type]
    (folder / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist", "sharded_backend_version": 1}))
    with (folder / ".metadata").open("wb") as file:
        _MetadataPickler(file).dump(dcp.Metadata(entries, storage_data=places, version="1.0.0"))
