"""A text with its percent or JSON escapes undone, since every encoder escapes different characters."""

import json
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any

from keyhatch.config.patterns import compile_regex

_UNFINISHED = re.compile(rb"(?:%[0-9a-f]?|\\ud[89ab]..(?:\\(?:u.{0,3})?)?|\\(?:u[0-9a-f]{0,3})?)\Z", re.I)
_LONGEST_ESCAPE = len(r"\ud83d\ude00")


@dataclass(frozen=True, slots=True)
class _Scheme:
    opener: bytes
    fences: bytes  # those that it would always escape, so that no escaped secret spans one
    sign: Any  # an escape that could hide a secret from a plain search
    escape: re.Pattern[bytes]
    undo: Callable[[bytes], bytes]


@lru_cache(maxsize=1024)
def _undo_percent(escape: bytes) -> bytes:
    return bytes([int(escape[1:], 16)])


@lru_cache(maxsize=4096)
def _undo_json(escape: bytes) -> bytes:
    return str(json.loads(b'"%s"' % escape)).encode(errors="surrogatepass")


_PERCENT = re.compile(rb"(%[0-9A-Fa-f]{2})")
_JSON = re.compile(
    rb'(\\(?:["\\/bfnrt]|u[Dd][89ABab][0-9A-Fa-f]{2}\\u[Dd][C-Fc-f][0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}))'
)
_SCHEMES = (
    _Scheme(b"%", b"\n ", compile_regex("%[0-9A-Fa-f]{2}"), _PERCENT, _undo_percent),
    # The escapes that JSON demands are too common to decode, so values and patterns allow for them instead.
    _Scheme(b"\\", b"\n", compile_regex(r"\\(?:/|u00(?:1[Bb]|[2-7][0-9A-Fa-f]))"), _JSON, _undo_json),
)


class View:
    """A stretch of a text, decoded."""

    def __init__(self, source: bytes, start: int, end: int, scheme: _Scheme) -> None:
        self._start = start
        self.end = end
        self._escaped = scheme.escape.split(source[start:end])  # literal text and escapes, by turns
        self._plain = self._escaped.copy()
        self._plain[1::2] = map(scheme.undo, self._escaped[1::2])
        self.text = b"".join(self._plain)

    def to_source(self, offset: int) -> int:
        """Where a byte of this view stood in the source."""
        if offset == len(self.text):
            return self.end
        part = bisect_right(self._plain_starts, offset) - 1
        return self._source_starts[part] + (0 if part % 2 else offset - self._plain_starts[part])

    def from_source(self, offset: int) -> int:
        """How many bytes of this view start before an offset of the source."""
        if offset >= self.end or offset <= self._start:
            return len(self.text) if offset >= self.end else 0
        part = bisect_right(self._source_starts, offset) - 1
        return self._plain_starts[part] + min(offset - self._source_starts[part], len(self._plain[part]))

    @cached_property
    def _plain_starts(self) -> list[int]:
        return list(accumulate(map(len, self._plain), initial=0))

    @cached_property
    def _source_starts(self) -> list[int]:
        return list(accumulate(map(len, self._escaped), initial=self._start))


def views(text: bytes) -> Iterator[View]:
    """One for each stretch that holds escapes, from the fence before it up to the next."""
    for scheme in _SCHEMES:
        end, stretch = 0, 1
        while scheme.opener in text and (sign := scheme.sign.search(text, end)):
            start = max(end, *(text.rfind(fence, end, sign.start()) for fence in scheme.fences))
            ends = (text.find(fence, sign.start() + stretch) for fence in scheme.fences)
            end = min((each for each in ends if each >= 0), default=len(text))
            yield View(text, start, end, scheme)
            stretch *= 2  # or a text of many short words would be decoded a word at a time


def unfinished_escape(text: bytes) -> int:
    """Where the text ends in part of an escape; or else its length."""
    match = _UNFINISHED.search(text, max(0, len(text) - _LONGEST_ESCAPE))
    return match.start() if match else len(text)
