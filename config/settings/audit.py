"""The `audit` section of the settings."""

from keyhatch.config.model import Model


class AuditSettings(Model):
    pass
