"""The `vault` section of the settings."""

from keyhatch.config.model import Model


class VaultSettings(Model):
    pass
