"""The `alerts` section of the settings."""

from keyhatch.config.model import Model


class AlertsSettings(Model):
    pass
