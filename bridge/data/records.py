"""Recognises the form of a record, and brings every kind of chat into the form of OpenAI messages."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from bridge.data.faults import BadRecord
from bridge.data.media import IMAGE_SUFFIXES, Media
from bridge.data.parts import Attachments, locate
from bridge.data.sample import IGNORED
from bridge.data.vision import Placed
from bridge.limits import CHAT_MESSAGES, parse_json, require_within

type Record = dict[str, Any]

# The first form that has its column in a record wins: Alpaca sets, for one, often carry a rendered `text` too.
_FORM_BY_COLUMN = {
    "input_ids": "tokens",
    "messages": "messages",
    "conversations": "sharegpt",
    "instruction": "alpaca",
    "completion": "prompt_completion",
    "text": "text",
}
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
}
_SYNONYMS = {
    "value": "content",
    **dict.fromkeys(("reasoning", "thinking"), "reasoning_content"),
    **dict.fromkeys(("train", "loss"), "weight"),
}
_FILE_COLUMNS = ("video", "image", "path", "video_path", "image_path", "media_path", "file_name", "file")
_CAPTION_COLUMNS = ("caption", "cap", "prompt", "text")


@dataclass(frozen=True)
class Chat:
    messages: list[Record]
    tools: list[Record] | None
    media: tuple[Media, ...] = ()  # one for each image or video part, in order


@dataclass(frozen=True)
class Completion:
    prompt: str
    completion: str


@dataclass(frozen=True)
class Tokens:
    ids: np.ndarray
    labels: np.ndarray | None  # unshifted; None for plain text, which is cut into windows
    omitted: tuple[str, ...] = ()  # what the chat template left out
    visuals: tuple[Placed, ...] = ()


def _rename(raw: Any, columns: dict[str, str]) -> tuple[Record, Record]:
    """The record under our names, and the part of it that the user has named."""
    record = _fields(raw, "a record")
    renamed = {ours.lower(): record.pop(theirs.lower(), None) for ours, theirs in columns.items()}
    if columns and all(value is None for value in renamed.values()):
        raise BadRecord(f"dataset.columns names {list(columns.values())}, but the columns are {list(raw)}.")
    return record | {name: value for name, value in renamed.items() if value is not None}, renamed


def parse_captioned(raw: Any, columns: dict[str, str]) -> tuple[Media, list[str]]:
    """A video or an image, and its one or more captions."""
    if unread := [name for name in columns if name.lower() not in ("video", "image", "caption")]:
        raise BadRecord(f"dataset.columns.{unread[0]} is not read. Name the column of video, image or caption.")
    record, renamed = _rename(raw, columns)

    def column(names: tuple[str, ...]) -> str:
        chosen = [name for name in names if name in renamed] or names  # what the user has named has no stand-in
        if found := next((name for name in chosen if record.get(name)), None):
            return found
        raise BadRecord(
            f"`{chosen[0]}` is missing or empty, among the columns {list(raw)}. Fill it in; for a column of another "
            f"name, set dataset.columns.{chosen[0]}."
        )

    file_column, captions = column(_FILE_COLUMNS), record[column(_CAPTION_COLUMNS)]
    captions = captions if isinstance(captions, list) else [captions]
    if not all(isinstance(caption, str) and caption.strip() for caption in captions):
        raise BadRecord(f"a caption must be text that is not blank, not {captions!r:.60}.")
    file = locate(record[file_column])
    file = file.strip() if isinstance(file, str) else file
    is_image = file.lower().endswith(IMAGE_SUFFIXES) if isinstance(file, str) else file_column.startswith("image")
    return Media("image" if is_image else "video", (file,)), [caption.strip() for caption in captions]


def parse_record(raw: Any, form: str, columns: dict[str, str]) -> Chat | Completion | Tokens | str:
    record, renamed = _rename(raw, columns)
    if form == "auto":
        # Columns that the user has named say more than those that happen to be there.
        forms = (form for names in (renamed, record) for column, form in _FORM_BY_COLUMN.items() if column in names)
        form = next(forms, form)
    if form in ("tokens", "text", "prompt_completion") and not isinstance(record.get("completion"), list):
        _refuse_media(record, "image", "images", "video", "videos")
    match form:
        case "tokens":
            return _tokens(record)
        case "text":
            return _get(record, "text", str)
        case "messages" | "sharegpt":
            return _chat(record, _get(record, "messages" if form == "messages" else "conversations", list))
        case "alpaca":
            return _chat(record, _alpaca_turns(record))
        case "prompt_completion" if isinstance(record.get("completion"), list):
            prompt = [_fields(turn, "a message") | {"weight": 0} for turn in _get(record, "prompt", list)]
            return _chat(record, prompt + record["completion"])
        case "prompt_completion":
            return Completion(_get(record, "prompt", str), _answer(record, "completion"))
    raise BadRecord(
        f"the columns {list(raw)} are of no known form. A record needs messages, conversations, instruction and "
        "output, prompt and completion, text, or input_ids. Name yours with dataset.columns, as in "
        "dataset.columns.prompt=question dataset.columns.completion=answer."
    )


def _refuse_media(record: Record, *keys: str) -> None:
    if found := [key for key in keys if record.get(key)]:
        raise BadRecord(f"`{found[0]}` cannot be used: only images and videos are, and only in a chat. Remove it.")


def _fields(value: Any, what: str) -> Record:
    if not isinstance(value, dict):
        raise BadRecord(f"{what} must be an object with named fields, not {value!r:.60}.")
    fields = {key.strip().lower(): item for key, item in value.items() if item is not None}
    if len(fields) < sum(item is not None for item in value.values()):
        raise BadRecord(f"two of the fields {list(value)} differ only in case or spaces. Remove one.")
    return fields


def _get(record: Record, key: str, kind: type, default: Any = None) -> Any:
    value = record.get(key, default)
    if value is None:
        raise BadRecord(
            f"`{key}` is missing or null, among the fields {list(record)!s:.200}. Add it; for a column of another "
            "name, set dataset.columns."
        )
    if kind is not str and isinstance(value, str):  # CSV cells and many hub sets hold JSON as text
        try:
            value = parse_json(value) if value.strip() else kind()
        except ValueError as error:
            raise BadRecord(f"`{key}` must be valid JSON ({error}), not {value!r:.60}.") from None
    if not isinstance(value, kind):
        expected = {"str": "a string", "list": "a list", "dict": "an object"}[kind.__name__]
        raise BadRecord(f"`{key}` must be {expected}, not {value!r:.60}.")
    return value


def _answer(record: Record, key: str) -> str:
    if not (text := _get(record, key, str)):
        raise BadRecord(f"`{key}` is empty. Fill it in, or remove the record.")
    return text


def _tokens(record: Record) -> Tokens:
    if unread := [key for key in ("loss_mask", "seq_lengths") if key in record]:
        raise BadRecord(f"`{unread[0]}` is not read. Give one sample a row, with {IGNORED} in `labels` for no loss.")
    ids = np.array(_integers(record, "input_ids"))

    def column(key: str, default: np.ndarray) -> np.ndarray:
        values = np.array(_integers(record, key)) if key in record else default
        if len(values) != len(ids):
            raise BadRecord(f"there are {len(ids)} input_ids but {len(values)} {key}. Give one for each, unshifted.")
        return values

    ones = np.ones_like(ids)
    labels = np.where(column("completion_mask", ones) * column("assistant_masks", ones), column("labels", ids), IGNORED)
    real = column("attention_mask", ones) != 0
    if not real.any():
        raise BadRecord("`attention_mask` hides every token. Remove the record.")
    ids, labels = ids[real], labels[real]
    used = np.append(ids, labels[labels != IGNORED])
    if len(wrong := used[(used < 0) | (used >= 2**31)]):
        raise BadRecord(f"token id {wrong[0]} is outside the vocabulary. Only `labels` may hold {IGNORED}.")
    return Tokens(ids.astype(np.int32), labels.astype(np.int32))


def _integers(record: Record, key: str) -> list[int]:
    values = _get(record, key, list)
    if not values or not set(map(type, values)) <= {int, bool}:
        raise BadRecord(f"`{key}` must be a list of one or more integers, not {values!r:.60}.")
    return values


def _alpaca_turns(record: Record) -> list[Record]:
    question = "\n".join(filter(None, (_get(record, "instruction", str), _get(record, "input", str, ""))))
    pairs = [*_get(record, "history", list, []), [question, _answer(record, "output")]]
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadRecord("`history` must be a list of [question, answer] pairs.")
    return [{"role": ("user", "assistant")[side], "content": pair[side]} for pair in pairs for side in (0, 1)]


def _chat(record: Record, turns: list[Any]) -> Chat:
    _refuse_media(record, "audio", "audios")
    require_within(CHAT_MESSAGES, "messages", len(turns))
    attachments = Attachments(record)
    messages = [_message(_fields(turn, "a message"), attachments) for turn in turns]
    if not any(message["role"] == "assistant" for message in messages):
        raise BadRecord("the chat has no assistant turn, so nothing to learn from. Add one, or remove the record.")
    if (system := _get(record, "system", str, "")) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    elif system and system.strip() not in str(messages[0]["content"]):
        raise BadRecord("`system` differs from the chat's own system turn. Join them, or remove one.")
    tools = _get(record, "tools" if "tools" in record else "functions", list, [])
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRecord("`tools` must be a list of objects.")
    return Chat(messages, [_as_function(tool) for tool in tools] or None, attachments.finish())


def _message(turn: Record, attachments: Attachments) -> Record:
    speaker = str(turn.pop("role", turn.pop("from", ""))).strip().lower()
    if speaker not in _ROLES:
        raise BadRecord(f"a message's role must be system, user, assistant or tool, not {speaker!r}.")
    for theirs, ours in _SYNONYMS.items():
        if theirs in turn:
            turn.setdefault(ours, turn[theirs])
    if speaker == "function_call":
        text = str(turn.pop("content", ""))
        turn["tool_calls"] = text if text.lstrip().startswith("[") else f"[{text}]"
    if "function_call" in turn:
        if turn.get("tool_calls"):
            raise BadRecord("a turn has both `function_call` and `tool_calls`. List every call in `tool_calls`.")
        turn["tool_calls"] = [turn.pop("function_call")]
    calls = [_tool_call(_fields(call, "a tool call")) for call in _get(turn, "tool_calls", list, [])]
    turn.pop("tool_calls", None)  # templates ask whether the key is there
    if calls:
        turn["tool_calls"] = calls
    if isinstance(parts := turn.get("content"), dict) and _ROLES[speaker] == "tool":
        turn["content"] = json.dumps(parts, ensure_ascii=False)
    reasoning = _get(turn, "reasoning_content", str, "")
    if turn.get("weight", 1) not in (0, 1):
        raise BadRecord(f"a turn's `weight` must be 0 or 1, not {turn['weight']!r}.")
    if not isinstance(parts, list):
        parts = [{"text": _get(turn, "content", str, "" if calls or reasoning else None)}]
    return turn | {"role": _ROLES[speaker], "content": _content(parts, _ROLES[speaker], attachments)}


def _content(given: list[Any], role: str, attachments: Attachments) -> str | list[Record]:
    """Text, unless it holds an image or a video."""
    parts = []
    for part in (_fields(part, "a content part") for part in given):
        if part.get("type", "text" if "text" in part else None) in ("text", "input_text", "output_text"):
            text = _get(part, "text", str)
            parts += [{"type": "text", "text": text}] if role == "assistant" else attachments.split(text)
        else:
            parts.append(attachments.take(part))
    if all(part["type"] == "text" for part in parts):
        return "".join(part["text"] for part in parts)
    if role == "assistant":
        raise BadRecord("an assistant's turn holds an image or video, which no model can write. Move it to the user's.")
    return parts


def _tool_call(call: Record) -> Record:
    call = _as_function(call)
    function = _get(call, "function", dict)
    arguments = _get(function, "parameters" if "parameters" in function else "arguments", dict, {})
    return call | {"function": {"name": _get(function, "name", str), "arguments": arguments}}


def _as_function(tool: Record) -> Record:
    return {"type": "function", **tool} if "function" in tool else {"type": "function", "function": tool}
