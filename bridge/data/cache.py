"""A folder of results that are built once, by whichever process comes first, and named by their inputs' content."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock

from bridge.data.config import DatasetConfig
from bridge.errors import BridgeError
from bridge.weights.output import sync_tree

SAMPLED_BYTES = 1 << 28  # what is read up front of a file that is not tokenised up front
_BLOCK = 1 << 16
_CHEAP_BYTES = 1 << 25


def digest_of(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def spread_blocks(size: int, budget: int | None) -> Iterator[tuple[int, int]]:
    """Ranges that cover `size` items, or about `budget` of them at even distances."""
    stride = _BLOCK * (max(1, -(-size // budget)) if budget else 1)
    return ((start, min(start + _BLOCK, size)) for start in range(0, size, stride))


class Cache:
    def __init__(self, config: DatasetConfig) -> None:
        home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
        self.folder = Path(config.cache_dir or Path(home, "bridge")).expanduser()

    def entry(self, name: str, build: Callable[[Path], object]) -> Path:
        """The folder that `build` filled, now or earlier. It appears whole or not at all."""
        entry, draft = self.folder / name, self.folder / f"{name}.partial"
        try:
            if entry.exists():
                return entry
            self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self.folder / f"{name}.lock"):
                if not entry.exists():
                    shutil.rmtree(draft, ignore_errors=True)  # left by a killed process
                    draft.mkdir()
                    try:
                        build(draft)
                        sync_tree(draft)
                        draft.rename(entry)
                    finally:
                        shutil.rmtree(draft, ignore_errors=True)
        except OSError as error:
            raise BridgeError(
                f"The data cache {self.folder} cannot be written: {error}. Set dataset.cache_dir to another folder."
            ) from error
        return entry

    def digest(self, files: list[Path], budget: int | None = None) -> str:
        """Of the files' content, reading at most `budget` bytes of each. Large files are read once per version."""
        stats = [(str(file.resolve()), file.stat()) for file in files]
        if sum(stat.st_size for _, stat in stats) < _CHEAP_BYTES:
            return digest_files(files, budget)
        name = "digest-" + digest_of(budget, [(path, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats])
        if self.folder.exists() and not os.access(self.folder, os.W_OK) and not (self.folder / name).exists():
            return digest_files(files, budget)  # a cache that was prepared elsewhere may be mounted read-only
        entry = self.entry(name, lambda draft: (draft / "digest").write_text(digest_files(files, budget)))
        return (entry / "digest").read_text()


def digest_files(files: list[Path], budget: int | None) -> str:
    digest = hashlib.sha256()
    for file in files:
        size = file.stat().st_size
        digest.update(size.to_bytes(8))
        try:
            with file.open("rb") as stream:
                for start, stop in spread_blocks(size, budget):
                    stream.seek(start)
                    digest.update(stream.read(stop - start))
        except OSError as error:
            raise BridgeError(f"{file} cannot be read: {error}") from error
    return digest.hexdigest()[:32]
