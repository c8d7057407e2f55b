"""Renders a chat with the model's template, and finds the assistant's turns in the text.

A turn runs from the end of the generation prompt through its end-of-turn token. Both ends are found by rendering the
chat up to there. Such a shorter rendering need not be a prefix of the whole (Qwen3 shows only the last reasoning), but
it has the same end-of-turn tokens, so places are counted from those.
"""

import contextlib
import json
import os
from datetime import datetime
from functools import cached_property
from typing import Any

from bridge.data.media import BadRecord
from bridge.data.parts import KINDS
from bridge.data.records import Chat, Record

# Templates that print today's date get the one that Llama's fall back on, so that the tokens never change.
# It is a macro because transformers lets no function into a template.
_DATE_CODES = {f"%{code}": datetime(2024, 7, 26).strftime(f"%{code}") for code in [*"aAbBdDeFHIjmMpSTyYzZ", "-d", "-m"]}
_FIXED_DATE = "{%% macro strftime_now(text) %%}{{ text%s }}{%% endmacro %%}\n" % "".join(  # noqa: UP031
    f" | replace{pair}" for pair in _DATE_CODES.items()
)
_MARK = "\ue000"
_QUESTION = {"role": "user", "content": "?"}
_MARKED_ANSWER = {"role": "assistant", "content": _MARK}
_UNCLEAR = "the assistant's turns cannot be told apart in this chat template. Set dataset.chat_template to another."


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise BadRecord(
                "this is chat data, but the tokenizer has no chat template. "
                "Set dataset.chat_template to a Jinja file, or use the model's instruct version."
            )
        self.tokenizer = tokenizer
        after_answer = self._render([_QUESTION, _MARKED_ANSWER], None).partition(_MARK)[2]
        added = [token for token in tokenizer.get_added_vocab() if token.strip() and token in after_answer]
        first = min(added, key=lambda token: (after_answer.index(token), -len(token)), default=None)
        self.end_of_turn: str = first or after_answer.strip()
        self.has_prompt = self._render([_QUESTION], None, prompt=True) != self._render([_QUESTION], None)

    def render(self, chat: Chat) -> tuple[str, list[tuple[int, int]], tuple[str, ...]]:
        """The text, its supervised spans, and the parts of the chat that the template left out."""
        messages, tools = [self._for_template(message) for message in chat.messages], chat.tools
        text = whole = self._render(messages, tools)
        if self.end_of_turn and (defused := self._defuse([messages, tools])) != [messages, tools]:
            messages, tools = defused
            whole = self._render(messages, tools)
        if len(whole) != len(text):
            raise BadRecord(_UNCLEAR)
        spans, omitted, end = [], set(), 0
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            previous_end, (start, end) = end, self._span(whole, messages, tools, index)
            text_elsewhere = message["content"] not in whole[start:end] and message["content"] in whole
            if not previous_end <= start <= end or (text_elsewhere and _is_plain(message)):
                raise BadRecord(_UNCLEAR)
            if message.get("weight", 1):
                spans.append((start, end))
                omitted |= _left_out(message, whole[start:end])
        if tools and not any(str(_name(tool)) in whole[: spans[0][0] if spans else None] for tool in tools):
            omitted.add("the list of tools")
        return text, spans, tuple(sorted(omitted))

    @cached_property
    def placeholders(self) -> dict[str, str]:
        """What the template writes for an image and for a video."""
        found, mark = dict.fromkeys(KINDS, ""), {"type": "text", "text": _MARK}
        for kind in KINDS:
            with contextlib.suppress(BadRecord, IndexError):  # a template for text alone
                found[kind] = self._render([_QUESTION | {"content": [mark, {"type": kind}, mark]}], None).split(_MARK)[
                    1
                ]
        return found

    def _span(self, whole: str, messages: list[Record], tools: Any, index: int) -> tuple[int, int]:
        start, exact = len(whole), False
        if index and self.has_prompt:
            start, exact = self._locate(whole, self._render(messages[:index], tools, prompt=True))
        if not exact:  # DeepSeek's prompt opens a <think> that finished turns lack
            header = self._render([*messages[:index], _MARKED_ANSWER], tools).rpartition(_MARK)[0]
            start = min(start, self._locate(whole, header)[0])
        last = index + 1 == len(messages)
        end = len(whole) if last else self._locate(whole, self._render(messages[: index + 1], tools))[0]
        closing = whole.rfind(self.end_of_turn, start, end)
        return start, end if closing < 0 else closing + len(self.end_of_turn)

    def _locate(self, whole: str, beginning: str) -> tuple[int, bool]:
        """Where a rendering of the first messages ends in the whole, and whether its last turn is all there."""
        if whole.startswith(beginning):
            return len(beginning), True
        if not self.end_of_turn or (turns := beginning.count(self.end_of_turn)) > whole.count(self.end_of_turn):
            raise BadRecord(_UNCLEAR)
        rest, tail = (text.split(self.end_of_turn, turns)[-1] for text in (whole, beginning))
        shared = len(os.path.commonprefix([rest, tail]))  # noqa: RUF071 (these are not paths)
        return len(whole) - len(rest) + shared, shared == len(tail)

    def _defuse(self, value: Any) -> Any:
        """Changes end-of-turn text that the chat itself quotes into other text of the same length."""
        if isinstance(value, dict):
            return {key: item if key == "role" else self._defuse(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._defuse(item) for item in value]
        return value.replace(self.end_of_turn, self.end_of_turn[:-1] + "_") if isinstance(value, str) else value

    def _for_template(self, message: Record) -> Record:
        if "tool_calls" not in message or self._takes_objects:
            return message
        calls = [
            call | {"function": call["function"] | {"arguments": _json(call["function"]["arguments"])}}
            for call in message["tool_calls"]
        ]
        return message | {"tool_calls": calls}

    @cached_property
    def _takes_objects(self) -> bool:
        """Most templates serialise a call's arguments themselves; DeepSeek's needs them as text."""
        call = {"type": "function", "id": "123456789", "function": {"name": "f", "arguments": {"key": 1}}}
        try:
            return "{'key'" not in self._render([_QUESTION, _MARKED_ANSWER | {"tool_calls": [call]}], None)
        except BadRecord:
            return False

    def _render(self, messages: list[Record], tools: Any, prompt: bool = False) -> str:
        try:
            template = _FIXED_DATE + self.tokenizer.get_chat_template(tools=tools)
            return self.tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=template, tokenize=False, add_generation_prompt=prompt
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise BadRecord(
                f"the chat template fails on this chat: {error}\nChange the record, or set dataset.chat_template."
            ) from error


def _is_plain(message: Record) -> bool:
    """Whether every template has to show this turn's content as it is."""
    content = message["content"]
    return "tool_calls" not in message and "</think>" not in content and content == content.strip()


def _left_out(message: Record, turn: str) -> set[str]:
    if any(_name(call) not in turn for call in message.get("tool_calls", [])):
        raise BadRecord("the chat template leaves out tool calls. Set dataset.chat_template to one that shows them.")
    thought, _, answer = message["content"].rpartition("</think>")
    reasoning = message.get("reasoning_content") or thought.replace("<think>", "")
    parts = {"reasoning": reasoning, "an assistant turn's text": answer}
    return {name for name, part in parts.items() if part.strip() not in turn}


def _name(tool: Record) -> Any:
    return tool["function"].get("name") if isinstance(tool["function"], dict) else None


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
