"""The `broker` section of the settings."""

from keyhatch.config.model import Model
from keyhatch.config.settings.values import Endpoint, HostPort


class BrokerSettings(Model):
    listen: HostPort = Endpoint("127.0.0.1", 8081)
