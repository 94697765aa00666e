"""The `proxy` section of the settings."""

from pydantic import PositiveInt

from keyhatch.config.model import Model, OneOrMore
from keyhatch.config.settings.values import Endpoint, HostPort, LocalPath


class ProxySettings(Model):
    listen: HostPort = Endpoint("127.0.0.1", 8080)
    advertise: HostPort | None = None
    """The address that sandboxes use, if it differs from `listen`."""
    workers: PositiveInt = 1
    upstream_ca: OneOrMore[LocalPath] = ()
    """PEM files trusted beside certifi's roots."""
    connect_to: dict[HostPort, HostPort] = {}
    """Like curl's --connect-to. It is the operator's word, so the address is not checked."""
