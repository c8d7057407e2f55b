"""Turns records into tokens and labels."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from bridge.data.chat import ChatTemplate
from bridge.data.config import DatasetConfig
from bridge.data.records import BadRecord, Chat, Completion, Tokens, parse_record
from bridge.data.sample import IGNORED
from bridge.data.tokenizer import load_tokenizer
from bridge.errors import BridgeError


@dataclass(frozen=True)
class Batch:
    """Consecutive records of one part of a source."""

    part: int
    name: str
    records: list[tuple[int, Any]]


@dataclass(frozen=True)
class Encoder:
    config: DatasetConfig
    folder: Path
    trust_remote_code: bool

    def __reduce__(self) -> tuple[Any, ...]:
        return Encoder, (self.config, self.folder, self.trust_remote_code)  # a worker loads its own tokenizer

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.folder, self.config.chat_template, self.trust_remote_code)

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    def encode(self, batch: Batch) -> list[tuple[int, Tokens]]:
        """Each record's line and tokens."""
        encoded = []
        for line, record in batch.records:
            try:
                if tokens := self._encode(record):
                    encoded.append((line, tokens))
            except BadRecord as error:
                raise BridgeError(f"{batch.name}:{line}: {error}") from None
        return encoded

    def _encode(self, record: Any) -> Tokens | None:
        match parse_record(record, self.config.type, self.config.columns):
            case Tokens() as tokens:
                return tokens
            case Chat() as chat:
                text, spans, omitted = self.template.render(chat)
                return Tokens(*self._label(text, spans, add_special_tokens=False), omitted)
            case Completion(prompt, completion):
                text = prompt + completion
                ids, labels = self._label(text, [(len(prompt), len(text))], add_special_tokens=True)
                ids = self._closed(ids)
                return Tokens(ids, np.append(labels[: len(ids) - 1], ids[-1]))
            case str(text) if text.strip():
                return Tokens(self._closed(self._tokenize(text)["input_ids"]), None)
        return None

    def _tokenize(self, text: str, **options: bool) -> Any:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise BadRecord(f"{text[error.start]!a} is half of a character. Mend or remove it.") from None
        # Base models' own post-processors add BOS; a chat template writes it itself.
        return self.tokenizer(text, return_attention_mask=False, verbose=False, **options)

    def _label(self, text: str, spans: list[tuple[int, int]], add_special_tokens: bool) -> tuple[Any, Any]:
        """Tokenises the text as a whole, and supervises each token that overlaps a span."""
        if not self.tokenizer.is_fast:
            raise BadRecord("a loss mask needs a tokenizer with a tokenizer.json. Give rows of input_ids and labels.")
        encoding = self._tokenize(text, add_special_tokens=add_special_tokens, return_offsets_mapping=True)
        ids = np.array(encoding["input_ids"], dtype=np.int32)
        starts, ends = np.array(encoding["offset_mapping"]).reshape(-1, 2).T
        supervised = np.zeros(len(ids), dtype=bool)
        for start, end in spans:
            supervised |= (ends > start) & (starts < end)
        return ids, np.where(supervised, ids, IGNORED)

    def _closed(self, ids: Any) -> np.ndarray:
        """With one EOS at the end."""
        if (eos := self.tokenizer.eos_token_id) is None:
            raise BadRecord(f"nothing can end this text. Set eos_token in {self.folder / 'tokenizer_config.json'}.")
        return np.array(ids if len(ids) and ids[-1] == eos else [*ids, eos], dtype=np.int32)
