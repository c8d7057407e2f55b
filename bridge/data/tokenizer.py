"""A model's tokenizer, with the user's chat template."""

from pathlib import Path
from typing import Any

from bridge.errors import BridgeError
from bridge.weights.config_files import read_json, read_text

_VOCABULARIES = ("tokenizer.json", "vocab.*", "merges.txt", "*.model", "*.tiktoken", "tekken.json")
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tokenization_*.py")
_TEMPLATES = ("chat_template.*", "additional_chat_templates/*")


def read_chat_template(value: str) -> str:
    """The template that `dataset.chat_template` holds or names."""
    if "{{" in value or "{%" in value:
        return value
    try:
        return read_text(Path(value).expanduser())
    except (OSError, ValueError) as error:
        raise BridgeError(f"dataset.chat_template must be a Jinja template or a file with one: {error}") from error


def tokenizer_files(folder: Path) -> list[Path]:
    """The files that decide how text is tokenised."""
    return _find(folder, _VOCABULARIES + _SETTINGS + _TEMPLATES)


def has_tokenizer(folder: Path) -> bool:
    return bool(_find(folder, _VOCABULARIES))


def load_tokenizer(folder: Path, chat_template: str | None = None, trust_remote_code: bool = False) -> Any:
    # Given config.json alone, transformers builds a tokenizer with an empty vocabulary.
    if not has_tokenizer(folder):
        raise BridgeError(
            f"{folder} has no tokenizer. Put the model's tokenizer files there, or train on rows of input_ids "
            "or on .bin/.idx files, which need none."
        )
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        if (processors := folder / "chat_template.json").exists():  # the one that knows images
            tokenizer.chat_template = read_json(processors)["chat_template"]
    except (OSError, ValueError, ImportError, KeyError) as error:
        raise BridgeError(f"The tokenizer in {folder} cannot be loaded: {error}") from error
    if chat_template is not None:
        tokenizer.chat_template = read_chat_template(chat_template)
    return tokenizer


def _find(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return sorted({file for pattern in patterns for file in folder.glob(pattern)})
