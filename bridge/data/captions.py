"""Finds videos and images with their captions: in a list, in FastVideo's merge.txt, or as x.mp4 beside x.txt."""

import glob
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from bridge.data.config import DatasetConfig
from bridge.data.faults import naming
from bridge.data.media import IMAGE_SUFFIXES, VIDEO_SUFFIXES, Media
from bridge.data.readers import file_format, read_file
from bridge.data.records import parse_captioned
from bridge.data.sources import find_source
from bridge.errors import BridgeError

_MERGE_FILE = "merge.txt"


@dataclass(frozen=True)
class Captioned:
    media: Media
    captions: list[str]
    origin: str

    @property
    def name(self) -> str:
        return file if isinstance(file := self.media.files[0], str) else self.origin


def read_captioned(config: DatasetConfig) -> Iterator[Captioned]:
    path = Path(str(config.path)).expanduser()
    if (path / _MERGE_FILE).is_file():
        path /= _MERGE_FILE
    if path.is_file() and file_format(path) == "text":
        return _merged(path, config)
    pattern = glob.escape(str(path)) + "/**" * path.is_dir() if path.exists() else str(path)
    found = sorted(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207 (Path.glob has hidden files)
    media = [file for file in found if file.suffix.lower() in IMAGE_SUFFIXES + VIDEO_SUFFIXES]
    if not media:
        return _listed(str(config.path), config)
    lists = [file for file in found if file_format(file) not in (None, "text")]
    if len(lists) == 1 and not any(file.with_suffix(".txt").exists() for file in media):
        return _listed(str(lists[0]), config)
    config.refuse("on videos with their captions beside them", "columns", "media_folder", "subset", "split", "revision")
    return map(_paired, media)


def _paired(file: Path) -> Captioned:
    if not (text := file.with_suffix(".txt")).is_file():
        raise BridgeError(f"{file} has no caption. Write it in {text.name}, or give a list of captions in --data-path.")
    caption = "".join(record["text"] for _, record in read_file(text, "document"))
    with naming(str(text)):
        return Captioned(*parse_captioned({"path": str(file.absolute()), "caption": caption}, {}), str(file))


def _merged(file: Path, config: DatasetConfig) -> Iterator[Captioned]:
    for line, record in read_file(file, "line"):
        names = [Path(name.strip()).expanduser() for name in record["text"].split(",")]
        if len(names) != 2 or file_format(names[1]) in (None, "text"):
            raise BridgeError(
                f"{file}:{line}: a text file must hold lines of FOLDER,LIST.json, as FastVideo's {_MERGE_FILE} does. "
                "Give that, a list of videos and captions, or a folder of x.mp4 with x.txt."
            )
        # FastVideo's paths start where it was run, which is most often a folder above this file.
        starts = [start for start in (Path(), *file.absolute().parents) if (start / names[1]).is_file()]
        if not starts:
            raise BridgeError(f"{file}:{line}: {names[1]} does not exist here, or in a folder above it. Mend the path.")
        folder = config.media_folder or str(starts[0] / names[0])
        yield from _listed(str(starts[0] / names[1]), replace(config, media_folder=folder))


def _listed(path: str, config: DatasetConfig) -> Iterator[Captioned]:
    for part in find_source(path, config).parts():
        folder = config.media_folder_of(part.name)
        for line, record in part.read():
            with naming(origin := f"{part.name}:{line}"):
                media, captions = parse_captioned(record, config.columns)
            yield Captioned(replace(media, folder=_holder(folder, media.files[0])), captions, origin)


def _holder(folder: str, file: str | bytes) -> str:
    """FastVideo's list lies beside the folder `videos`, and its paths start inside that."""
    inner = Path(folder, "videos")
    is_inside = isinstance(file, str) and inner.is_dir() and not Path(folder, file).exists() and (inner / file).exists()
    return str(inner) if is_inside else folder
