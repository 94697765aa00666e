"""The finder for well-known formats."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any

import re2

from keyhatch.addons.scanner.spans import Span
from keyhatch.config.patterns import SECRET_GROUP, beginnings, compile_regex

LONGEST_TOKEN = 32 * 1024
CONTEXT = 32  # the bytes before a match that decide whether it is one

# What may stand before a token: no letter or digit, unless it ends an escape or a terminal's colour code.
_BOUNDARY = r"(?:[^0-9A-Za-z]|\\[nrt]|\\u[0-9A-Fa-f]{4}|\x1b\[[0-9;]*[mK])"
# In protobuf and in git's deltas a length comes first, and that byte may happen to be a letter.
_AFTER_A_LENGTH = f"(?:{_BOUNDARY}|[^0-9A-Za-z][0-9A-Za-z])"

# Each search may read to the end of its word. So in a text that is full of tokens, the word is masked whole.
_MANY = 16
_REST_OF_WORD = re.compile(rb"[\w-]*")

_BASE64 = re.compile(rb"[0-9A-Za-z+/]+|[0-9A-Za-z_-]+")
_MOST_SIGNS_IN_BASE64 = 6


class Tokens:
    def __init__(self, regexes: Mapping[str, str], boundary: str) -> None:
        self._boundary = boundary
        self._regexes = {kind: _with_group(regex) for kind, regex in regexes.items()}
        self._choices = "|".join(self._regexes.values()).replace(SECRET_GROUP, "(?:")
        self._any = compile_regex(f"{boundary}(?:{self._choices})")  # no groups, which keeps RE2 in its DFA

    def find(self, text: bytes, before: int) -> Iterator[Span]:
        position = found = 0
        while (match := self._any.search(text, position)) and match.start() + 1 < before:
            span = self._identify(text, *match.span())
            if (found := found + 1) > _MANY and (rest := _REST_OF_WORD.match(text, span.end)):
                span = replace(span, end=rest.end())
            if not _inside_base64(text, span.start, span.end):
                yield span
            position = max(span.end - 1, match.start() + 1)  # its last byte may be the next one's boundary

    def pending(self, text: bytes) -> int:
        match = self._begun.search(text, max(0, len(text) - LONGEST_TOKEN))
        return int(match.start()) + 1 if match else len(text)

    def _identify(self, text: bytes, start: int, end: int) -> Span:
        likely = sorted(self._set.Match(text[start:end]) or ())
        for kind, regex in chain((self._each[number] for number in likely), self._each):
            if match := regex.fullmatch(text, start, end):
                first, last = (
                    match.span(1) if match.lastindex else (start + 1, end)
                )  # a group may be optional
                return Span(first, last, kind)
        raise RuntimeError("a token matches the patterns together, and none of them alone")

    @cached_property
    def _each(self) -> list[tuple[str, Any]]:
        return [(kind, compile_regex(self._boundary + regex)) for kind, regex in self._regexes.items()]

    @cached_property
    def _set(self) -> Any:
        """Only a short cut: it answers nothing when it runs out of memory."""
        regexes = re2.Set.FullMatchSet(self._any.options)
        for _, regex in self._each:
            regexes.Add(regex.pattern)
        regexes.Compile()
        return regexes

    @cached_property
    def _begun(self) -> Any:
        # Anchored at the end, so RE2 reads backwards and stops as soon as no pattern fits.
        return compile_regex(rf"{self._boundary}(?:{beginnings(self._choices)})\z")


def tokens_of(regexes: Mapping[str, str], *, after_lengths: bool = False) -> Tokens:
    return _compiled(tuple(regexes.items()), _AFTER_A_LENGTH if after_lengths else _BOUNDARY)


@lru_cache(maxsize=4)
def _compiled(regexes: tuple[tuple[str, str], ...], boundary: str) -> Tokens:
    return Tokens(dict(regexes), boundary)


def _with_group(regex: str) -> str:
    return f"(?:{regex})" if SECRET_GROUP in regex else f"{SECRET_GROUP}{regex})"


def _inside_base64(text: bytes, start: int, end: int) -> bool:
    """In an encoded image `+`, `/`, `-` and `_` are no boundaries, and any prefix turns up by chance."""
    lead = text[max(0, start - CONTEXT) : start]
    return (
        len(lead) == CONTEXT
        and _BASE64.fullmatch(text, start - CONTEXT, end) is not None
        and lead != lead.lower()
        and sum(map(lead.count, b"+/-_")) <= _MOST_SIGNS_IN_BASE64
    )
