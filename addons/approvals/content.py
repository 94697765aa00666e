"""Reading as much of a body as an approval binds."""

from contextlib import suppress
from dataclasses import dataclass

from keyhatch.addons.refusals.git import is_push
from keyhatch.addons.wire import Exchange
from keyhatch.config.git import Push, parse_push
from keyhatch.config.model import format_size
from keyhatch.config.refusal import Code, builtin
from keyhatch.config.request import Request

LARGEST_BODY = 1_000_000
_PROBE = b"0000"


@dataclass(frozen=True, slots=True)
class Content:
    """The part of a body that an approval binds."""

    data: bytes
    text: str | None  # how it reads, if it can be read
    size: int | None

    @classmethod
    def of_body(cls, body: bytes, *, encoded: bool) -> "Content":
        try:
            return cls(body, None if encoded and body else body.decode(), len(body))
        except UnicodeDecodeError:
            return cls(body, None, len(body))

    @classmethod
    def of_push(cls, push: Push) -> "Content":
        """The commands name each commit by its hash, so they settle the outcome however the pack is built."""
        lines = [f"{it.ref}: {_change(it.old, it.new)}" for it in push.commands]
        lines += [f"option: {option}" for option in push.options]
        return cls(push.raw, "\n".join(lines), None)


async def read_content(request: Request, exchange: Exchange) -> Content | None:
    """None for git's probe."""
    encoded = request.header(b"content-encoding").lower() not in ("", "identity")
    pushing = is_push(exchange.head) and request.path.endswith("/git-receive-pack") and not encoded
    if pushing or (exchange.head.length or 0) <= LARGEST_BODY:
        body, complete = await exchange.peek(LARGEST_BODY + 1)
        if pushing and body == _PROBE:
            return None
        with suppress(ValueError):
            if pushing and (push := parse_push(body)).commands:
                return Content.of_push(push)
        if complete and len(body) <= LARGEST_BODY:
            return Content.of_body(body, encoded=encoded)
    message = f"A request that needs approval may carry at most {format_size(LARGEST_BODY)}. Send less."
    raise builtin(Code.BODY_TOO_LARGE, "approval-body", message)


def _change(old: str, new: str) -> str:
    if not new.strip("0"):
        return f"delete (was {old})"
    return f"update {old} to {new}" if old.strip("0") else f"create at {new}"
