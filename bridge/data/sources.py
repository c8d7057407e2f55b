"""What a `dataset.path` stands for: local files, a .bin/.idx pair, an Energon set or a hub data set."""

import glob
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from bridge.data.config import DatasetConfig
from bridge.data.media import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from bridge.data.readers import KNOWN_SUFFIXES, Records, file_format, numbered_rows, read_file, read_opening
from bridge.errors import BridgeError
from bridge.models.hub import is_hub_id

logger = logging.getLogger(__name__)

ENERGON_FOLDER = ".nv-meta"
_NOT_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_(infos?|dict)\.json|state\.json|_success", re.IGNORECASE)
_UNREAD_DATA = {".xz", ".zstd", ".zip", ".7z", ".rar", ".tar", ".tgz", ".gz", ".bz2", ".zst", ".lz4"}
_UNREAD_DATA |= {".xlsx", ".xls", ".ods", ".feather", ".avro", ".orc", ".pq"}
_JSON_RECORD = re.compile(
    r'[\s[]*\{\s*".{0,1000}?(?<=")(messages|conversations|instruction|prompt|input_ids)"\s*:', re.DOTALL
)
_HELD_OUT = {"test", "val", "valid", "validation", "dev", "eval"}


@dataclass(frozen=True)
class Part:
    """A file, or a shard of a hub data set."""

    name: str
    read: Callable[[], Records]


@dataclass(frozen=True)
class Source:
    path: str
    config: DatasetConfig
    files: list[Path]  # none for a hub data set; of an Energon set, its dataset.yaml

    @property
    def indexed(self) -> bool:
        return bool(self.files) and self.files[0].suffix == ".bin"

    @property
    def energon(self) -> bool:
        return bool(self.files) and self.files[0].parent.name == ENERGON_FOLDER

    @property
    def names(self) -> list[str]:
        return [str(file) for file in self.files] or [f"{self.path}[{self.config.split}]"]

    @property
    def media_folders(self) -> list[str]:
        return [self.config.media_folder_of(name) for name in self.names]

    def parts(self) -> list[Part]:
        if self.files:
            return [Part(str(file), partial(read_file, file, self.config.sample_by)) for file in self.files]
        rows = self._load_from_hub()
        if not self.config.streaming:
            return [Part(self.names[0], partial(numbered_rows, rows))]
        return [
            Part(f"{self.names[0]} shard {index}", partial(numbered_rows, rows.shard(rows.num_shards, index)))
            for index in range(rows.num_shards)
        ]

    def _load_from_hub(self) -> Any:
        import datasets

        config = self.config
        try:
            return datasets.load_dataset(
                self.path, config.subset, split=config.split, revision=config.revision, streaming=config.streaming
            )
        except Exception as error:  # datasets, the hub client and its HTTP library share no base class
            raise BridgeError(
                f"{self.path} is not a file or folder here, and cannot be loaded from the hub: {error}\n"
                "Check the path, or dataset.subset and dataset.split."
            ) from error


def is_energon_set(path: str) -> bool:
    return Path(path, ENERGON_FOLDER).expanduser().is_dir()


def find_source(path: str, config: DatasetConfig) -> Source:
    if is_energon_set(path):
        if config.type not in ("auto", "energon"):
            raise BridgeError(f"{path} is an Energon set, but dataset.type is {config.type}. Remove that key.")
        idle = ("subset", "revision", "streaming", "media_folder", "attend_across_documents")
        config.refuse(f"on {path}, which is an Energon set", *idle)
        if not (description := Path(path, ENERGON_FOLDER, "dataset.yaml").expanduser()).is_file():
            raise BridgeError(f"{path} is no whole Energon set ({description} is missing). Run `energon prepare`.")
        return Source(path, replace(config, type="energon"), [description])
    if config.type == "energon":
        raise BridgeError(
            f"{path} is not a folder that holds {ENERGON_FOLDER}. Make an Energon set with `energon prepare` or "
            "`bridge data prepare --format energon`. For a metadataset, name its sets in dataset.blend."
        )
    source = Source(path, config, _find_files(path))
    if source.files:
        config.refuse(f"on {path}, which is not a hub data set", "subset", "split", "revision")
    if config.type == "auto":
        _refuse_records_as_text(source.files)
    if source.indexed:
        config.refuse(f"on {path}, whose tokens are read in place", "streaming")
    if config.type != "auto" and source.indexed != (config.type == "indexed"):
        fault = "is" if source.indexed else "is not"
        raise BridgeError(f"{path} {fault} a .bin/.idx pair, but dataset.type is {config.type}. Remove that key.")
    return source


def _refuse_records_as_text(files: list[Path]) -> None:
    """An editor may have saved chats as .txt, and the model would learn their JSON."""
    for file in [file for file in files if file_format(file) == "text"][:1]:
        if _JSON_RECORD.match(read_opening(file)):
            raise BridgeError(
                f"{file} holds JSON records, but its name says plain text. End it with .jsonl, or pass "
                "--dataset-type text to train on it as it is."
            )


def _find_files(path: str) -> list[Path]:
    local = Path(path).expanduser()
    prefix = re.sub(r"\.(bin|idx)$", "", str(local))
    pair = [Path(f"{prefix}.bin"), Path(f"{prefix}.idx")]
    if not (local.exists() and local not in pair) and any(file.exists() for file in pair):
        if missing := [file for file in pair if not file.exists()]:
            raise BridgeError(f"{missing[0]} is missing. A .bin file and its .idx file must lie side by side.")
        return pair
    if local.is_file():
        if not file_format(local):
            raise BridgeError(f"The name of {path} must tell its format: end it with one of {KNOWN_SUFFIXES}.")
        return [local]
    pattern = f"{glob.escape(str(local))}/**" if local.is_dir() else str(local)
    found = sorted(Path(name) for name in glob.glob(pattern, recursive=True))  # noqa: PTH207 (Path.glob has hidden files)
    if not found:
        if is_hub_id(path) and not file_format(local) and local not in pair:
            return []
        raise BridgeError(f"The data path {path} does not exist. Give a file, folder, glob or hub data set.")
    found = [file for file in found if not file.is_dir() and not _NOT_DATA.fullmatch(file.name)]
    files = [file for file in found if file_format(file)]
    if not files:
        raise BridgeError(
            f"{path} holds no file that ends with {KNOWN_SUFFIXES}. "
            "Name .bin/.idx files by their prefix, or several of them in dataset.blend."
        )
    others = [
        file for file in found if not (file_format(file) or file.suffix.lower() in IMAGE_SUFFIXES + VIDEO_SUFFIXES)
    ]
    if unread := [file for file in others if file.suffix.lower() in _UNREAD_DATA]:
        raise BridgeError(
            f"{unread[0]} looks like data, but its format is not read. Unpack or convert it to one of "
            f"{KNOWN_SUFFIXES}, or choose the other files with a glob, such as '*{files[0].suffix}'."
        )
    if others:
        logger.warning("Left out %d files of unknown format, such as %s.", len(others), others[0])
    if local.is_dir():
        _refuse_mixed_splits(local, files)
    return files


def _refuse_mixed_splits(folder: Path, files: list[Path]) -> None:
    held_out = [file for file in files if _HELD_OUT & set(re.split("[^a-z]", str(file.relative_to(folder)).lower()))]
    if 0 < len(held_out) < len(files):
        raise BridgeError(
            f"{folder} holds {held_out[0]}, which does not look like training data. Choose the files with a glob, "
            f"such as '{folder}/train*', or '{folder}/**' for all."
        )
