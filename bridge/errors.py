"""The error that users can act on."""

import difflib
from collections.abc import Iterable


class BridgeError(Exception):
    """A fault in the user's input or environment. The message names the cause and the fix."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0)
    return f"Did you mean {nearest[0]}?" if nearest else ""
