"""The records of one file, each with its line or row number."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from bridge.errors import BridgeError

type Records = Iterator[tuple[int, Any]]

_FORMATS = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    ".txt": "text",
    ".parquet": "parquet",
    ".arrow": "arrow",
}
KNOWN_SUFFIXES = ", ".join(_FORMATS)
_GAP = re.compile(r"[\s,\ufeff]*")
_UNDECODED = re.compile("[\udc80-\udcff\0]")


def file_format(file: Path) -> str | None:
    return _FORMATS.get(Path(re.sub(r"\.(gz|bz2|zst|lz4)$", "", file.name).lower()).suffix)


def read_file(file: Path, sample_by: str) -> Records:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        match file_format(file):
            case "json":
                yield from _read_json(file)
            case "csv":
                yield from _read_csv(file)
            case "text":
                yield from _read_text(file, sample_by)
            case "parquet":
                parquet = pq.ParquetFile(file, pre_buffer=False, buffer_size=1 << 20)
                if "vae_latent_bytes" in parquet.schema_arrow.names:
                    raise BridgeError(
                        f"{file} holds video latents, which are prepared already and which no language model reads. "
                        "Train on it as it is, with a video pipeline in --hf-path."
                    )
                yield from numbered_rows(row for batch in parquet.iter_batches(256) for row in batch.to_pylist())
            case "arrow":
                batches = pa.ipc.open_stream(pa.input_stream(file))
                yield from numbered_rows(row for batch in batches for row in batch.to_pylist())
    except (OSError, pa.ArrowException) as error:
        raise BridgeError(f"{file} cannot be read: {error}") from error


def numbered_rows(rows: Iterable[dict[str, Any]]) -> Records:
    return enumerate(map(_without_nulls, rows), 1)


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all others, which would end up in the text of tool calls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(item) for item in value]
    return value


def _lines(file: Path) -> Iterator[str]:
    import pyarrow as pa

    with io.TextIOWrapper(pa.input_stream(file), encoding="utf-8-sig", errors="surrogateescape") as stream:
        for number, line in enumerate(stream, 1):
            if ("\0" in line or not line.isascii()) and _UNDECODED.search(line):
                raise BridgeError(
                    f"{file}:{number}: this is not UTF-8 text, or it holds a NUL byte. Save the file as UTF-8."
                )
            yield line


def _read_json(file: Path) -> Records:
    """JSON Lines, or one array. Arrow's reader would turn text into timestamps, and knows no line numbers."""
    lines, decoder = _lines(file), json.JSONDecoder()
    text, at, number, in_array = "", 0, 1, False

    def advance(to: int) -> None:
        nonlocal at, number
        number, at = number + text.count("\n", at, to), to

    while True:
        advance(_GAP.match(text, at).end())  # type: ignore[union-attr]
        if text.startswith("]" if in_array else "[", at):
            in_array, at = not in_array, at + 1
            continue
        try:
            record, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            # The text ends with a whole line, so only an error at its very end can be cured by reading on.
            if error.pos == len(text) and (more := "".join(itertools.islice(lines, 1 + text.count("\n", at)))):
                text, at = text[at:] + more, 0
                continue
            if at == len(text) and not in_array:
                return
            near = text[max(at, error.pos - 30) : error.pos + 30]
            cause = "the file ends too early" if error.pos == len(text) else f"{error.msg}, near {near!r}"
            raise BridgeError(f"{file}:{number}: this is not valid JSON ({cause}). Mend or remove it.") from None
        yield number, record
        advance(end)


def _read_csv(file: Path) -> Records:
    """Every cell stays text: 007 and NA are answers like any other."""
    csv.field_size_limit(2**31 - 1)
    first = next((line for line in _lines(file) if line.strip()), "")
    delimiter = max(",;\t|", key=first.count)
    rows = csv.reader(_lines(file), delimiter=delimiter, skipinitialspace=f"{delimiter} " in first, strict=True)
    header: list[str] = []
    number = 1
    try:
        for row in rows:
            if not "".join(row).strip():
                pass
            elif not header:
                header = row
                if twice := [name for name in header if name and header.count(name) > 1]:
                    raise csv.Error(f"the column {twice[0]} appears twice")
            elif len(row) != len(header):
                raise csv.Error(f"{len(row)} cells under a header of {len(header)}")
            else:
                yield number, dict(zip(header, row, strict=True))
            number = rows.line_num + 1
    except csv.Error as error:
        raise BridgeError(
            f"{file}:{number}: {error}. The first row must name the columns, and a cell that holds a separator, "
            'a quote or a line break must be in "quotes".'
        ) from None


def _read_text(file: Path, sample_by: str) -> Records:
    def document(numbered: tuple[int, str]) -> int:
        return {"line": numbered[0], "paragraph": numbered[1].isspace(), "document": 0}[sample_by]

    for _, group in itertools.groupby(enumerate(_lines(file), 1), document):
        numbers, lines = zip(*group, strict=True)
        if not (text := "".join(lines)).isspace():
            yield numbers[0], {"text": text.removesuffix("\n")}
