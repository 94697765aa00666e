"""The broker's listener."""

import asyncio
import logging
import signal
import socket
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn
from fastapi import FastAPI

from keyhatch.broker.app import create_app
from keyhatch.broker.core import Broker
from keyhatch.config.problem import Problem
from keyhatch.config.settings import Settings
from keyhatch.config.settings.broker import BrokerSettings

log = logging.getLogger(__name__)

_DRAIN = 5  # seconds for calls in flight at a stop
_KEEP_ALIVE = 75  # seconds: longer than any client of ours keeps a connection, so none is closed under a call


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Left to `run`, since uvicorn would raise the signal again and spoil the exit status."""
        yield


async def run(settings: Settings) -> None:
    """Until SIGTERM or SIGINT. SIGHUP reloads the policy."""
    signals: asyncio.Queue[signal.Signals] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    broker = Broker(settings)
    async with serving(broker, create_app(broker)):
        while await signals.get() is signal.SIGHUP:
            broker.background.spawn(broker.policy.reload())


@asynccontextmanager
async def serving(broker: Broker, app: FastAPI) -> AsyncIterator[None]:
    settings = broker.settings.broker
    server = _Server(_configure(settings, app))
    # The port comes first: a second broker started by mistake must not publish its policy.
    with _bind(settings) as listener:
        async with broker.running():
            task = asyncio.create_task(server.serve([listener]))
            log.info("the broker is listening on %s", settings.listen)
            try:
                yield
            finally:
                server.should_exit = True
                broker.workers.close()
                await task


def _configure(settings: BrokerSettings, app: FastAPI) -> uvicorn.Config:
    tls = settings.tls
    config = uvicorn.Config(
        app,
        ssl_certfile=tls.cert_file if tls else None,
        ssl_keyfile=tls.key_file if tls else None,
        lifespan="off",
        ws="none",
        log_config=None,
        log_level=logging.WARNING,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=_KEEP_ALIVE,
        timeout_graceful_shutdown=_DRAIN,
    )
    try:
        config.load()
    except ssl.SSLError:
        raise Problem("broker.tls must name a PEM certificate and its unencrypted key") from None
    except OSError as error:
        raise Problem(f"cannot read the files of broker.tls: {error.strerror}") from None
    return config


def _bind(settings: BrokerSettings) -> socket.socket:
    listen = settings.listen
    if not (listen.is_loopback or settings.tls or settings.allow_plain_http):
        raise Problem(
            f"on {listen} the broker would send keys and credentials in clear. "
            "Set broker.tls, or broker.allow_plain_http if the network itself encrypts."
        )
    try:
        family = socket.AF_INET6 if ":" in listen.host else socket.AF_INET
        listener = socket.create_server((listen.host, listen.port), family=family, backlog=1024)
    except OSError as error:
        raise Problem(f"the broker cannot listen on {listen}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # accepted sockets inherit it
    return listener
