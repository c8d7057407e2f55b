"""What is wrong with a record, and where it is."""

import contextlib
from collections.abc import Iterator

from bridge.errors import BridgeError
from bridge.limits import PastLimit


class BadRecord(Exception):
    """What is wrong with a record. Whoever knows its file and line adds them."""


@contextlib.contextmanager
def naming(origin: object) -> Iterator[None]:
    try:
        yield
    except BadRecord as error:
        raise BridgeError(f"{origin}: {error}") from None
    except PastLimit as error:
        raise BridgeError(f"{origin}: this record is refused, as {error}. Shorten or remove it.") from None
