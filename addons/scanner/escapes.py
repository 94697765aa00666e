"""A text with its percent or JSON escapes undone, since every encoder escapes different characters."""

import json
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate

_SHORTEST_STRETCH = 2048  # so that a text of many short lines is not decoded one line at a time
_UNFINISHED = re.compile(rb"(?:%[0-9a-f]?|\\ud[89ab]..(?:\\(?:u.{0,3})?)?|\\(?:u[0-9a-f]{0,3})?)\Z", re.I)
_LONGEST_ESCAPE = len(r"\ud83d\ude00")


@dataclass(frozen=True, slots=True)
class _Scheme:
    sign: re.Pattern[bytes]  # an escape that could hide a secret from a plain search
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
    _Scheme(_PERCENT, _PERCENT, _undo_percent),
    _Scheme(re.compile(rb"\\(?:/|u[0-9A-Fa-f]{4})"), _JSON, _undo_json),
)


class View:
    """Some whole lines of a text, decoded. No escaped secret spans lines: its breaks would be escaped too."""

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
    """One for each stretch of lines that holds escapes. Each begins with the line break before it."""
    for scheme in _SCHEMES:
        end = 0
        while sign := scheme.sign.search(text, end):
            start = max(text.rfind(b"\n", end, sign.start()), end)
            line_end = text.find(b"\n", sign.end() + _SHORTEST_STRETCH)
            end = len(text) if line_end < 0 else line_end
            yield View(text, start, end, scheme)


def unfinished_escape(text: bytes) -> int:
    """Where the text ends in part of an escape; or else its length."""
    match = _UNFINISHED.search(text, max(0, len(text) - _LONGEST_ESCAPE))
    return match.start() if match else len(text)
