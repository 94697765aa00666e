"""The form of a line of the record.

    {"seq":7,...,"prev":"<the hash of line 6>","hash":"<SHA-256 of all the bytes before this field's comma>"}

The bytes are hashed as they stand. So there is no canonical form to get wrong, and no way to change how a
line reads (with a repeated key, say) that keeps its hash.
"""

import re
from dataclasses import dataclass
from hashlib import sha256

START = re.compile(rb'\{"seq":(?P<seq>\d{1,19}),"time":"[^"]*","kind":"(?P<kind>[^"]*)"')
PREV = slice(-140, -76)
_ENDING = len(b',"hash":""}') + 64


@dataclass(frozen=True, slots=True)
class Head:
    """The latest record of a chain."""

    seq: int
    hash: str


GENESIS = Head(0, "0" * 64)


def link(head: Head, content: bytes) -> tuple[Head, bytes]:
    """Make a JSON object the record after `head`. Gives the new head, and the line."""
    seq = head.seq + 1
    hashed = b'{"seq":%d,%b,"prev":"%b"' % (seq, content[1:-1], head.hash.encode())
    digest = sha256(hashed).hexdigest()
    return Head(seq, digest), b'%b,"hash":"%b"}' % (hashed, digest.encode())


def hash_of(line: bytes) -> str | None:
    """The line's hash, if the one that it ends with is true."""
    digest = sha256(line[:-_ENDING]).hexdigest()
    return digest if line.endswith(b',"hash":"%b"}' % digest.encode()) else None


def stated_hash(line: str) -> str:
    return line[-66:-2]


def stated_seq(line: bytes) -> int | None:
    start = START.match(line)
    return int(start["seq"]) if start else None
