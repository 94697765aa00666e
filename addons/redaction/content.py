"""What a message's head says about its body, and so how that body is read."""

from collections.abc import Callable
from dataclasses import dataclass

from keyhatch.addons.redaction.bodies import Body, Encoded, Judge, Messages, Plain
from keyhatch.addons.scanner.containers import AwsChunked, GitPush
from keyhatch.addons.scanner.decoders import CODINGS, Decoder, Nested, Undecodable
from keyhatch.addons.scanner.stream import Scanner
from keyhatch.addons.wire import Headers

_GIT_PUSH = b"application/x-git-receive-pack-request"
_IN_MESSAGES = (b"application/grpc", b"application/connect+")
_WITH_CHECKSUMS = (b"application/x-git-", b"application/zip", b"application/gzip", b"application/x-gzip")
_CHECKSUMS = frozenset(
    b"""content-digest content-md5 digest docker-content-digest repr-digest x-amz-content-sha256
    x-amz-checksum-crc32 x-amz-checksum-crc32c x-amz-checksum-crc64nvme x-amz-checksum-sha1
    x-amz-checksum-sha256 x-amz-crc32 x-amz-trailer x-checksum-md5 x-checksum-sha1 x-checksum-sha256
    x-goog-hash x-ms-content-crc64""".split()
)
_READ = _CHECKSUMS | {b"content-encoding", b"content-type", b"content-length", b"grpc-encoding"}
_READ |= {b"connect-content-encoding"}
_ACCEPTED = frozenset({b"identity", *CODINGS})


@dataclass(frozen=True, slots=True)
class Content:
    media_type: bytes
    length: int | None
    codings: tuple[bytes, ...]  # in the order in which they were applied
    aws_chunked: bool
    message_coding: bytes
    checksummed: bool  # a change of one byte would make the receiver reject it

    @classmethod
    def of(cls, headers: Headers) -> "Content":
        fields: dict[bytes, bytes] = {}
        for key, value in headers:
            if (name := key.lower()) in _READ:
                fields[name] = fields[name] + b"," + value.lower() if name in fields else value.lower()
        media_type = fields.get(b"content-type", b"")
        codings = _list(fields[b"content-encoding"]) if b"content-encoding" in fields else []
        length = fields.get(b"content-length", b"")
        return cls(
            media_type,
            int(length) if length.isdigit() else None,
            tuple([coding for coding in codings if coding not in (b"identity", b"aws-chunked")]),
            fields.get(b"x-amz-content-sha256", b"").startswith(b"streaming-"),
            fields.get(b"grpc-encoding") or fields.get(b"connect-content-encoding", b""),
            not _CHECKSUMS.isdisjoint(fields) or media_type.startswith(_WITH_CHECKSUMS),
        )

    @property
    def has_lengths(self) -> bool:
        """Whether a string in it follows a byte that gives its length."""
        return b"proto" in self.media_type or self.media_type.startswith((_GIT_PUSH, b"application/grpc"))

    def open(self, scanner: Scanner, judge: Judge, *, maskable: bool, resizable: bool, lenient: bool) -> Body:
        """A compressed body changes its length when it is masked, so it has to be `resizable` too."""
        maskable = maskable and not self.checksummed

        def read(decoder: Callable[[], Decoder | None], *, resizable: bool) -> Body:
            try:
                if not (opened := decoder()):
                    return Plain(scanner, judge, maskable=maskable)
            except Undecodable:
                if not lenient:
                    raise
                return Plain(scanner, judge, maskable=False)
            live = self.length is None
            return Encoded(
                scanner, judge, opened, maskable=maskable and resizable, live=live, lenient=lenient
            )

        if self.media_type.startswith(_IN_MESSAGES) and not self.codings:
            return Messages(
                lambda packed: read(lambda: _coding(self.message_coding) if packed else None, resizable=False)
            )
        return read(self._decoder, resizable=resizable)

    def _decoder(self) -> Decoder | None:
        if len(self.codings) > 1 or (self.aws_chunked and b"zstd" in self.codings):
            raise Undecodable("it has one encoding inside another")
        decoder = _coding(self.codings[0]) if self.codings else None
        if self.aws_chunked:
            return Nested(AwsChunked(), decoder) if decoder else AwsChunked()
        if self.media_type.startswith(_GIT_PUSH):
            return Nested(decoder, GitPush()) if decoder else GitPush()
        return decoder


def accept_only_decodable(headers: Headers) -> Headers:
    """So that an origin does not choose a coding for which its answer would be refused."""
    return tuple(
        [(key, _decodable(value) if key.lower() == b"accept-encoding" else value) for key, value in headers]
    )


def _decodable(accepted: bytes) -> bytes:
    offers = _list(accepted.lower())
    known = [offer for offer in offers if offer.partition(b";")[0].strip() in _ACCEPTED]
    return accepted if known == offers else b", ".join(known) or b"identity"


def _coding(name: bytes) -> Decoder:
    if name not in CODINGS:
        raise Undecodable("its encoding is none of gzip, deflate, br and zstd")
    return CODINGS[name]()


def _list(value: bytes) -> list[bytes]:
    return [item for part in value.split(b",") if (item := part.strip())]
