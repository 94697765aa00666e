"""The finder for secrets whose values we hold."""

import json
import re
from base64 import b64encode
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache

from ahocorasick_rs import BytesAhoCorasick, Implementation, MatchKind

from keyhatch.addons.scanner.spans import Mask, Span
from keyhatch.config.secret import Secret

SHORTEST = 6  # anything shorter is all over ordinary data; this many last bytes of a form are its anchor
_LEAD = 3
_FEW_COMPARISONS = 64 * 1024  # anchors times bytes, below which building an automaton is not worth it
_MOST_ANCHORS = 4096  # in an automaton; more are only ever sought in a line of the log

_GAPS = bytes(range(0x21)) + b'"'
_SHAPE = bytes(byte if byte in _GAPS else ord("x") for byte in range(256))
_GAP = re.compile(b"[%s]" % re.escape(_GAPS))
_URL_SAFE = bytes.maketrans(b"+/", b"-_")


@dataclass(frozen=True, slots=True)
class Value:
    kind: str
    secret: Secret

    def forms(self) -> dict[bytes, Mask]:
        """Each way to write it but for escapes, which the scanner undoes. Not kept, so tasks stay small."""
        text = self.secret.reveal()
        raw = text.strip().encode(errors="surrogateescape")
        if len(raw) < SHORTEST:
            return {}
        in_json = json.dumps(text.strip(), ensure_ascii=False)[1:-1].encode(errors="surrogateescape")
        plain = dict.fromkeys(
            (raw, in_json, raw.replace(b" ", b"+")), Mask.NUMBER if raw.isdigit() else Mask.TEXT
        )
        in_hex = dict.fromkeys((raw.hex().encode(), raw.hex().upper().encode()), Mask.HEX)
        return plain | in_hex | dict.fromkeys(_in_base64(raw), Mask.BASE64)


def _in_base64(raw: bytes) -> Iterator[bytes]:
    """At each alignment, the characters that do not depend on what stands before or after."""
    for shift, skipped in enumerate((0, 2, 3)):
        core = b64encode(bytes(shift) + raw)[skipped : (shift + len(raw)) * 4 // 3]
        yield from (core, core.translate(_URL_SAFE))


@dataclass(frozen=True, slots=True)
class _Leads:
    """How the forms begin."""

    owners: dict[bytes, list[Value]]  # by their first one, two and three bytes
    longest: int
    has_gaps: bool

    @classmethod
    def of(cls, values: Iterable[Value]) -> "_Leads":
        forms = [(form, value) for value in values for form in value.forms()]
        owners = defaultdict(list)
        for lead, value in {(form[:size], value) for form, value in forms for size in range(1, _LEAD + 1)}:
            owners[lead].append(value)
        longest = max((len(form) for form, _ in forms), default=0)
        return cls(dict(owners), longest, any(_GAP.search(form) for form, _ in forms))


class Values:
    """A set that may change while streams are being scanned with it."""

    def __init__(self) -> None:
        self._by_anchor: dict[bytes, tuple[Value, ...]] = {}
        self._leads: _Leads | None = None

    def __bool__(self) -> bool:
        return bool(self._by_anchor)

    def add(self, value: Value) -> None:
        for anchor in _anchors(value):
            self._by_anchor[anchor] = (*self._by_anchor.get(anchor, ()), value)
        self._leads = None

    def remove(self, value: Value) -> None:
        for anchor in _anchors(value):
            if others := tuple(other for other in self._by_anchor[anchor] if other != value):
                self._by_anchor[anchor] = others
            else:
                del self._by_anchor[anchor]
        self._leads = None

    def find(self, text: bytes, before: int) -> Iterator[Span]:
        for value in {
            value for anchor in self._anchors_in(text) for value in self._by_anchor.get(anchor, ())
        }:
            for form, mask in value.forms().items():
                start = text.find(form)
                while 0 <= start < before:
                    yield Span(start, start + len(form), value.kind, True, mask)
                    start = text.find(form, start + len(form))

    def pending(self, text: bytes) -> int:
        """Only a form's first three bytes, its length and its spaces have a say.

        A sandbox can see what is held back. If every byte counted, it could guess a secret byte by byte.
        """
        leads = self._leads = self._leads or _Leads.of(set().union(*self._by_anchor.values()))
        tail = text[max(0, len(text) - leads.longest) :]
        if not leads.has_gaps:
            tail = tail[len(tail.translate(_SHAPE).rstrip(b"x")) :]
        for start in range(len(tail)):
            for value in leads.owners.get(tail[start : start + _LEAD], ()):
                if any(_could_begin(form, tail[start:]) for form in value.forms()):
                    return len(text) - len(tail) + start
        return len(text)

    def _anchors_in(self, text: bytes) -> Iterable[bytes]:
        """At least those that occur, by whichever way is cheapest for these sizes."""
        if len(self._by_anchor) * len(text) < _FEW_COMPARISONS and len(self._by_anchor) < len(text):
            return [anchor for anchor in tuple(self._by_anchor) if anchor in text]
        starts: Iterable[int] = range(len(text))
        if len(self._by_anchor) < min(len(text), _MOST_ANCHORS):
            hits = _automaton(tuple(self._by_anchor)).find_matches_as_indexes(text)
            starts = (
                start for _, first, end in hits for start in range(first, end)
            )  # a hit may hide another
        return {text[start : start + SHORTEST] for start in starts}


def _anchors(value: Value) -> set[bytes]:
    """The end of a form, because tokens of one kind all begin alike."""
    return {form[-SHORTEST:] for form in value.forms()}


def _could_begin(form: bytes, tail: bytes) -> bool:
    return (
        len(tail) < len(form)
        and form.startswith(tail[:_LEAD])
        and form.translate(_SHAPE).startswith(tail.translate(_SHAPE))
    )


@lru_cache(maxsize=64)
def _automaton(anchors: tuple[bytes, ...]) -> BytesAhoCorasick:
    return BytesAhoCorasick(anchors, MatchKind.LeftmostFirst, Implementation.DFA)
