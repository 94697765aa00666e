"""Uploads whose framing would hide a secret, and which no mask could leave valid."""

import re
import sys
import zlib
from contextlib import suppress

from keyhatch.addons.scanner.decoders import Decoder, Steps, Undecodable
from keyhatch.addons.scanner.encoders import Wrapper

_LONGEST_CHUNK_HEAD = 1024
_CHUNK_HEAD = re.compile(rb"([0-9A-Fa-f]{1,16})(?:;[\w=*-]+)*\r\n")
_PACKET_LENGTH = re.compile(rb"[0-9a-f]{4}")
_OFFSET_DELTA, _REF_DELTA = 6, 7


class AwsChunked(Decoder):
    """The data of S3's streaming uploads, joined, and then their trailers."""

    def read(self) -> Steps[None]:
        yield from self.between_frames(None)
        while size := (yield from self._chunk_size()):
            yield from self.copy(size)
            if (yield from self.take(2)) != b"\r\n":
                raise Undecodable("it is not valid aws-chunked")
        self.complete = True
        yield from self.copy(sys.maxsize)

    def _chunk_size(self) -> Steps[int]:
        while not (end := self.buffer.find(b"\n", 0, _LONGEST_CHUNK_HEAD) + 1):
            if len(self.buffer) >= _LONGEST_CHUNK_HEAD:
                break
            yield None
        if not (head := _CHUNK_HEAD.fullmatch((yield from self.take(end)))):
            raise Undecodable("it is not valid aws-chunked")
        return int(head[1], 16)


class GitPush(Decoder):
    """The commands of a push, then each object of its pack, inflated (gitformat-pack(5)).

    From the point where it stops being a push, it is given out as it is: git itself will reject it.
    """

    def read(self) -> Steps[None]:
        with suppress(zlib.error):
            hash_size = yield from self._read_commands()
            if self.buffer.startswith(b"PACK"):
                head = yield from self.take(12)
                for _ in range(int.from_bytes(head[8:])):
                    yield from self._read_object(hash_size)
        yield from self.copy(sys.maxsize)

    def _read_commands(self) -> Steps[int]:
        hash_size = 20
        while True:
            yield from self.wait(4)
            if not _PACKET_LENGTH.match(self.buffer):
                return hash_size
            line = (yield from self.take(max(4, int(self.buffer[:4], 16))))[4:]
            if b"object-format=sha256" in line:
                hash_size = 32
            yield line + b"\n"

    def _read_object(self, hash_size: int) -> Steps[None]:
        kind = (yield from self._skip_number()) >> 4 & 7
        if kind == _OFFSET_DELTA:
            yield from self._skip_number()
        elif kind == _REF_DELTA:
            yield from self.take(hash_size)
        yield from self.inflate(Wrapper.ZLIB)
        yield b"\0"  # so that no token runs on into the next object

    def _skip_number(self) -> Steps[int]:
        """One of variable length. Gives its first byte."""
        first = byte = (yield from self.take(1))[0]
        while byte & 0x80:
            byte = (yield from self.take(1))[0]
        return first
