"""Finding a model's files, in a folder or on the Hugging Face hub."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bridge.errors import BridgeError

# All that a model needs beside its weights.
ASSET_PATTERNS = (
    "config.json",
    "generation_config.json",
    "tokenizer*.*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "*.tiktoken",
    "*piece*.model",
    "tekken.json",
    "tokenization_*.py",
    "chat_template.*",
    "additional_chat_templates/*",
    "*processor_config.json",
    "LICENSE*",
)


def is_hub_id(path: str) -> bool:
    return not Path(path).expanduser().exists() and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", path) is not None


def download(repository: str, patterns: Sequence[str], revision: str | None = None) -> Path:
    """The folder of a hub model in the cache, with the files that match."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import IncompleteSnapshotError
    from huggingface_hub.utils import tqdm

    class LateBar(tqdm):
        """Stays out of sight when the files are cached."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"delay": 2})

    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=list(patterns), tqdm_class=LateBar))
    except IncompleteSnapshotError as error:
        # `transformers` caches only what it loads. Whatever is needed and missing is named when it is opened.
        return Path(error.snapshot_path)
    except Exception as error:  # the errors of the hub and of its HTTP library share no base
        raise BridgeError(
            f"{repository} is not a folder here, and the Hugging Face hub did not provide it "
            f"({str(error).strip().splitlines()[0]}). Check the name; for a gated model, run `hf auth login`."
        ) from None


def read_assets(folder: Path, patterns: Sequence[str]) -> dict[str, bytes]:
    paths = [path for pattern in patterns for path in folder.glob(pattern) if path.is_file()]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}
