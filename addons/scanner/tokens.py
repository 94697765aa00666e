"""The finder for well-known formats."""

import re
from collections.abc import Iterator, Mapping
from functools import cached_property, lru_cache
from typing import Any

from keyhatch.addons.scanner.spans import Span
from keyhatch.config.patterns import SECRET_GROUP, beginnings, compile_regex

LONGEST_TOKEN = 64 * 1024
CONTEXT = 32  # the bytes before a match that decide whether it is one

# What may stand before a token: no letter or digit, unless it ends an escape or a terminal's colour code.
_BOUNDARY = r"(?:[^0-9A-Za-z]|\\[nrt]|\x1b\[[0-9;]*[mK])"
# In protobuf and in git's deltas a length comes first, and that byte may happen to be a letter.
_AFTER_A_LENGTH = r"(?:[^0-9A-Za-z][0-9A-Za-z]?|\\[nrt])"
_REST_OF_WORD = r"[\w-]*"

_BASE64 = re.compile(rb"[0-9A-Za-z+/]+|[0-9A-Za-z_-]+")
_MOST_SIGNS_IN_BASE64 = 6


class Tokens:
    def __init__(self, regexes: Mapping[str, str], boundary: str) -> None:
        self._kinds = list(regexes)
        self._boundary = boundary
        self._choices = "|".join(_named(regex, number) for number, regex in enumerate(regexes.values()))
        self._whole = compile_regex(f"{boundary}(?:{self._choices})")

    def find(self, text: bytes, before: int) -> Iterator[Span]:
        position = 0
        while (match := self._whole.search(text, position)) and match.start() + 1 < before:
            start, end = match.span(match.lastindex or 0)
            if match.lastindex and not _inside_base64(text, start, end):
                yield Span(start, end, self._kinds[match.lastindex - 1])
            position = max(match.end() - 1, match.start() + 1)  # its last byte may be the next one's boundary

    def pending(self, text: bytes) -> int:
        match = self._begun.search(text, max(0, len(text) - LONGEST_TOKEN))
        return int(match.start()) + 1 if match else len(text)

    @cached_property
    def _begun(self) -> Any:
        # Anchored at the end, so RE2 reads backwards and stops as soon as no pattern fits.
        return compile_regex(rf"{self._boundary}(?:{beginnings(self._choices)})\z")


def tokens_of(regexes: Mapping[str, str], *, after_lengths: bool = False) -> Tokens:
    return _compiled(tuple(regexes.items()), _AFTER_A_LENGTH if after_lengths else _BOUNDARY)


@lru_cache(maxsize=4)
def _compiled(regexes: tuple[tuple[str, str], ...], boundary: str) -> Tokens:
    return Tokens(dict(regexes), boundary)


def _named(regex: str, number: int) -> str:
    """With exactly one group, around what is to be masked."""
    group = f"(?P<kind{number}>"
    if SECRET_GROUP in regex:
        return f"(?:{regex.replace(SECRET_GROUP, group)})"
    return f"{group}(?:{regex}){_REST_OF_WORD})"


def _inside_base64(text: bytes, start: int, end: int) -> bool:
    """In an encoded image `+`, `/`, `-` and `_` are no boundaries, and any prefix turns up by chance."""
    lead = text[max(0, start - CONTEXT) : start]
    return (
        len(lead) == CONTEXT
        and _BASE64.fullmatch(text, start - CONTEXT, end) is not None
        and lead != lead.lower()
        and sum(map(lead.count, b"+/-_")) <= _MOST_SIGNS_IN_BASE64
    )
