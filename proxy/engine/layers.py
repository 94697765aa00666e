"""What mitmproxy's layers need in order to run without the rest of mitmproxy."""

from copy import copy
from dataclasses import dataclass
from typing import cast

from mitmproxy import http
from mitmproxy.connection import Client, ConnectionState
from mitmproxy.options import Options
from mitmproxy.proxy.context import Context
from mitmproxy.proxy.layer import Layer


@dataclass(frozen=True, slots=True)
class _Options:
    """The options that the layers read. Should an upgrade read another, it fails instead of guessing."""

    proxy_debug: bool = False
    validate_inbound_headers: bool = True
    http2_ping_keepalive: int = 0


# A debugging aid that `python -O` leaves out. It checks each field's type, and doubles the cost of a head.
setattr(http.MessageData, "__post_init__", lambda self: None)  # noqa: B010

_OPTIONS = cast(Options, _Options())
# A layer uses its connection to address commands and to note what nothing here reads, so all share one.
_SHARED = Context(Client(peername=("", 0), sockname=("", 0), state=ConnectionState.OPEN), _OPTIONS)


def new_context() -> Context:
    context = copy(_SHARED)
    context.layers = []
    return context


def unhook(layer: Layer) -> None:
    """Free what a layer keeps for its place in a stack and for waiting on hooks, a kilobyte or so."""
    layer.context.layers.clear()
    del layer._paused_event_queue
