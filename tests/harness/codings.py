"""Compression as senders and receivers do it, by the libraries themselves."""

import zlib

import brotli
import zstandard

_WINDOW_BITS = {"gzip": 31, "deflate": 15, "bare deflate": -15}
CODINGS = [*_WINDOW_BITS, "br", "zstd"]


def encoding(coding):
    return {"Content-Encoding": coding.removeprefix("bare ")}


def compress_each(coding, texts):
    """One stream, flushed after each text, and then its end."""
    if coding == "br":
        packer = brotli.Compressor(quality=3)
        return [packer.process(text) + packer.flush() for text in texts] + [packer.finish()]
    if coding == "zstd":
        packer = zstandard.ZstdCompressor(write_checksum=True).compressobj()
        mode = zstandard.COMPRESSOBJ_FLUSH_BLOCK
    else:
        packer, mode = zlib.compressobj(wbits=_WINDOW_BITS[coding]), zlib.Z_SYNC_FLUSH
    return [packer.compress(text) + packer.flush(mode) for text in texts] + [packer.flush()]


def compress(coding, text):
    if coding in _WINDOW_BITS:
        return zlib.compress(text, wbits=_WINDOW_BITS[coding])
    return brotli.compress(text, quality=3) if coding == "br" else zstandard.compress(text)


def decompress(coding, data, whole=True):
    """All that a receiver could make of it."""
    if coding == "br":
        unpacker = brotli.Decompressor()
        text, ended = unpacker.process(data), unpacker.is_finished()
    else:
        bits = 15 if data.startswith(b"\x78") else _WINDOW_BITS.get(coding)
        unpacker = (
            zstandard.ZstdDecompressor().decompressobj() if coding == "zstd" else zlib.decompressobj(bits)
        )
        text, ended = unpacker.decompress(data), unpacker.eof
    assert ended or not whole
    return text
