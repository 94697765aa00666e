"""What the broker does beyond tasks and keys. Each adds its routes, loops and hooks, in this order."""

from collections.abc import Callable

from fastapi import FastAPI

from keyhatch.broker.allowance import routes as allowance
from keyhatch.broker.core import Broker

FEATURES: tuple[Callable[[Broker, FastAPI], None], ...] = (
    allowance.install,
)
