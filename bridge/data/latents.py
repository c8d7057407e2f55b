"""FastVideo's parquet files: a row holds a video's raw latent and its caption's embedding."""

import bisect
import contextlib
import functools
import itertools
import math
import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from bridge.data.clip import Clip
from bridge.data.faults import BadRecord, naming
from bridge.errors import BridgeError
from bridge.limits import ROW_BYTES, require_within
from bridge.models.pipeline import TEXT_LENGTH

PREPARE_HINT = "Make latents from videos and captions with `bridge data prepare --output FOLDER`, and train on FOLDER."
_TENSORS = ("vae_latent", "text_embedding")
_CONTENTS = [f"{tensor}_bytes" for tensor in _TENSORS]
_DESCRIPTIONS = [f"{tensor}_{part}" for tensor in _TENSORS for part in ("shape", "dtype")]
_PARTS = {"bytes": pa.binary(), "shape": pa.list_(pa.int64()), "dtype": pa.string()}
_SCHEMA = pa.schema(
    {"id": pa.string()}
    | {f"{tensor}_{part}": kind for tensor in _TENSORS for part, kind in _PARTS.items()}
    | dict.fromkeys(("file_name", "caption", "media_type"), pa.string())
    | dict.fromkeys(("width", "height", "num_frames"), pa.int64())
    | dict.fromkeys(("duration_sec", "fps"), pa.float64())
)
_DTYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16", "float64")}
_GROUP_BYTES = 1 << 22  # so a clip of real size is a row group, and is read alone


class Encoded(NamedTuple):
    """A row to write."""

    latent: torch.Tensor  # [channels, frames, height, width], not normalised
    text: torch.Tensor  # [length, width], not padded
    caption: str = ""
    file_name: str = ""
    media_type: str = "video"
    width: int = 0  # this and the rest are of the pixels that were encoded
    height: int = 0
    num_frames: int = 0
    fps: float = 0.0


def write_latents(file: Path, rows: Iterable[tuple[Any, ...]], group_bytes: int = _GROUP_BYTES) -> None:
    """`rows` have the fields of `Encoded`. A row group ends once it holds `group_bytes`."""
    plain = {"use_dictionary": False, "write_statistics": False}  # both would copy and compare whole tensors
    with pq.ParquetWriter(file, _SCHEMA, compression="zstd", **plain) as writer:
        records = (_record(Encoded(*row), f"{Path(file).stem}-{number}") for number, row in enumerate(rows, 1))
        for first in records:
            group, size = [], 0
            for record in itertools.chain([first], records):
                group.append(record)
                if (size := size + sum(len(record[column]) for column in _CONTENTS)) >= group_bytes:
                    break
            writer.write_table(pa.Table.from_pylist(group, _SCHEMA))


def _record(row: Encoded, name: str) -> dict[str, Any]:
    record = row._asdict() | {"id": name, "duration_sec": row.fps and row.num_frames / row.fps}
    for column, tensor in zip(_TENSORS, row[:2], strict=True):
        values = tensor.detach().float().cpu().numpy()  # FastVideo reads every tensor as float32
        record |= {f"{column}_bytes": values.tobytes(), f"{column}_shape": values.shape, f"{column}_dtype": "float32"}
    return record


def read_caption(origin: str) -> str:
    file, row = origin.rsplit(":", 1)
    with _opened(Path(file)) as parquet:
        captions = parquet.read(["caption"])
    return (captions[0][int(row) - 1].as_py() or "") if captions.num_columns else ""


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(file, pre_buffer=False) as parquet:
            yield parquet
    except (OSError, pa.ArrowException) as error:
        raise BridgeError(f"{file} cannot be read: {error}. Restore it, or remove it.") from error


class _Stored(NamedTuple):
    """How one tensor lies in its bytes."""

    column: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, column: str, shape: tuple[int, ...], dtype: Any) -> "_Stored":
        if (name := str(dtype).removeprefix("torch.")) not in _DTYPES:
            raise BadRecord(f"{column}_dtype is {dtype!r}. It must be one of {', '.join(_DTYPES)}.")
        return cls(column, shape, _DTYPES[name])

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def tensor(self, cell: Any) -> torch.Tensor:
        content = cell.as_buffer() if cell.is_valid else b""
        if len(content) != self.size:
            raise BadRecord(f"{self.column} has {len(content):,} bytes, but its shape and dtype need {self.size:,}.")
        tensor = torch.frombuffer(bytearray(content), dtype=self.dtype).view(self.shape).float()
        if not np.isfinite(tensor.numpy()).all():
            raise BadRecord(f"{self.column} holds NaN or infinity.")
        return tensor


@dataclass(frozen=True)
class Fit:
    """What the model takes."""

    channels: int
    text_width: int
    patch: tuple[int, ...]

    def check(self, latent: tuple[int, ...], text: tuple[int, ...]) -> None:
        other = "Prepare the data with this pipeline: `bridge data prepare`."
        if len(latent) != 4 or not all(isinstance(size, int) and size > 0 for size in latent):
            raise BadRecord(f"vae_latent_shape is {list(latent)}, not [channels, frames, height, width]. {other}")
        if len(text) != 2 or not all(isinstance(size, int) and size > 0 for size in text):
            raise BadRecord(f"text_embedding_shape is {list(text)}, not [length, width]. {other}")
        if latent[0] != self.channels:
            raise BadRecord(f"the latent has {latent[0]} channels, but the model takes {self.channels}. {other}")
        if text[1] != self.text_width:
            raise BadRecord(f"the text embedding is {text[1]} wide, but the model takes {self.text_width}. {other}")
        if text[0] > TEXT_LENGTH:
            raise BadRecord(f"the text has {text[0]} tokens, but the model takes at most {TEXT_LENGTH}. {other}")
        if any(size % side for size, side in zip(latent[1:], self.patch, strict=True)):
            raise BadRecord(
                f"the model's patch of {list(self.patch)} does not divide the latent's {list(latent[1:])} frames, "
                f"height and width. {other}"
            )


@functools.lru_cache(1 << 14)  # rows that are alike share one result
def _describe(fit: Fit, latent: tuple[int, ...], latent_dtype: Any, text: tuple[int, ...], text_dtype: Any) -> Any:
    latent = (latent[0], 1, *latent[1:]) if len(latent) == 3 else latent  # an image
    text = text[1:] if len(text) == 3 and text[0] == 1 else text  # a batch of one
    fit.check(latent, text)
    row = tuple(map(_Stored.of, _TENSORS, (latent, text), (latent_dtype, text_dtype)))
    require_within(ROW_BYTES, "bytes", sum(stored.size for stored in row))
    return row


@dataclass(eq=False, slots=True)
class _Group:
    file: Path
    number: int
    first_row: int  # within the file
    rows: list[tuple[_Stored, _Stored]]
    table: Any = None
    reading: threading.Lock = field(default_factory=threading.Lock)

    @property
    def size(self) -> int:
        return sum(stored.size for row in self.rows for stored in row)


def _read_groups(file: Path, fit: Fit) -> list[_Group]:
    with _opened(file) as parquet:
        if missing := [name for name in _CONTENTS + _DESCRIPTIONS if name not in parquet.schema_arrow.names]:
            raise BridgeError(f"{file} has no column {missing[0]}, so it is not in FastVideo's form. {PREPARE_HINT}")
        table = parquet.read(_DESCRIPTIONS, use_threads=False)
        counts = [parquet.metadata.row_group(number).num_rows for number in range(parquet.num_row_groups)]
        for name in _CONTENTS + _DESCRIPTIONS[::2]:
            kind, wanted = parquet.schema_arrow.field(name).type, "binary" if name in _CONTENTS else "list"
            if wanted not in str(kind).split("<")[0]:
                raise BridgeError(f"{file}: the column {name} must be of type {wanted}, not {kind}. {PREPARE_HINT}")
    rows: list[tuple[_Stored, _Stored]] = []
    for latent, latent_dtype, text, text_dtype in zip(*(table[n].to_pylist() for n in _DESCRIPTIONS), strict=True):
        with naming(f"{file}:{len(rows) + 1}"):
            rows.append(_describe(fit, tuple(latent or ()), latent_dtype, tuple(text or ()), text_dtype))
    bounds = enumerate(itertools.pairwise([0, *itertools.accumulate(counts)]))
    return [_Group(file, number, start, rows[start:stop]) for number, (start, stop) in bounds if stop > start]


class Latents:
    """The rows of some files. Parquet is read by row group, so the last `cache_bytes` of those stay in memory."""

    def __init__(self, files: list[Path], fit: Fit, cache_bytes: int) -> None:
        with ThreadPoolExecutor(8) as pool:  # a network file system answers slowly, but many at once
            self._groups = list(itertools.chain(*pool.map(functools.partial(_read_groups, fit=fit), files)))
        self.files = files
        self.bounds = [0, *itertools.accumulate(len(group.rows) for group in self._groups)]
        self.group_sizes = [group.size for group in self._groups]
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._room, self._lock = cache_bytes, threading.Lock()

    def __len__(self) -> int:
        return self.bounds[-1]

    def clip(self, index: int) -> Clip:
        which = bisect.bisect_right(self.bounds, index) - 1
        group, row = self._groups[which], index - self.bounds[which]
        (latent, text), origin = group.rows[row], f"{group.file}:{group.first_row + row + 1}"

        def load() -> tuple[torch.Tensor, torch.Tensor]:
            table = self._table(which)
            try:
                return latent.tensor(table[_CONTENTS[0]][row]), text.tensor(table[_CONTENTS[1]][row])
            except BadRecord as error:
                raise BridgeError(f"{origin}: {error} Prepare this video again, or remove the row.") from None

        channels, frames, height, width = latent.shape
        return Clip((channels, frames, height, width), text.shape[0], load, origin)

    def _table(self, which: int) -> pa.Table:
        group = self._groups[which]
        with group.reading:  # other threads wait for this read, and do not repeat it
            if (table := group.table) is None:
                with _opened(group.file) as parquet:
                    table = parquet.read_row_group(group.number, _CONTENTS, use_threads=False)
            with self._lock:
                if which not in self._cached:
                    self._cached[which], group.table = None, table
                    self._room -= self.group_sizes[which]
                self._cached.move_to_end(which)
                while self._room < 0 and len(self._cached) > 2:  # a step may lie across two groups of any size
                    oldest, _ = self._cached.popitem(last=False)
                    self._groups[oldest].table = None
                    self._room += self.group_sizes[oldest]
        return table
