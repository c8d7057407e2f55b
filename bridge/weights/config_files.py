"""JSON and YAML files that are read whole. Nothing here imports torch."""

import io
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from bridge import limits
from bridge.errors import BridgeError


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise BridgeError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")


def read_text(path: Path, limit: int = limits.JSON_BYTES) -> str:
    """Raises ValueError. It counts what it reads, since a pipe has no size."""
    content = bytearray()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            content += block
            limits.require_within(limit, "bytes", len(content))
    return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = limits.parse_json(read_text(path))
        limits.check_model_sizes(content)
    except limits.PastLimit as error:
        raise BridgeError(f"{path} is refused: {error}. Mend it, or download it again.") from None
    except ValueError as error:
        refuse_lfs_pointer(path)
        raise BridgeError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise BridgeError(f"{path} should hold a JSON object.")
    return content


def check_yaml(text: str) -> None:
    """Before it is loaded: deep nesting overflows the stack of the parser in C, and that ends the process."""
    anchors: dict[str | None, tuple[int, int]] = {}  # the nodes and the levels that an alias stands for
    opened: list[tuple[str | None, int]] = []  # each open collection's anchor, and the nodes before it
    nodes, levels = 0, [0]  # the most levels yet inside each of them
    for event in yaml.parse(text, yaml.SafeLoader):
        height = 0
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, nodes))
            levels.append(0)
            nodes += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, before), height = opened.pop(), levels.pop() + 1
            anchors[anchor] = (nodes - before, height)
        elif isinstance(event, yaml.NodeEvent):
            size, height = anchors.get(event.anchor, (1, 0)) if isinstance(event, yaml.AliasEvent) else (1, 0)
            nodes += size
        levels[-1] = max(levels[-1], height)
        limits.require_within(limits.YAML_NODES, "nodes", nodes)
        if len(opened) + height > limits.NESTING:
            raise limits.too_deep()


def read_yaml(path: Path) -> Any:
    """With any `${...}` left as the user wrote it."""
    try:
        check_yaml(text := read_text(path, limits.YAML_BYTES))
        return OmegaConf.to_container(OmegaConf.load(io.StringIO(text), max_yaml_expanded_nodes=None), resolve=False)
    except (OSError, ValueError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise BridgeError(f"{path} cannot be read as YAML: {error}") from None
