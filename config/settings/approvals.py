"""The `approvals` section of the settings."""

from keyhatch.config.model import Model


class ApprovalsSettings(Model):
    pass
