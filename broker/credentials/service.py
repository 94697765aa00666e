"""The parts put together, and their loops."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from keyhatch.broker.audit.store import append
from keyhatch.broker.core import Broker
from keyhatch.broker.credentials.ledger import Ledger
from keyhatch.broker.credentials.lending import Lender
from keyhatch.broker.credentials.minting import Minter
from keyhatch.broker.credentials.order import Order
from keyhatch.broker.credentials.providers import Providers
from keyhatch.broker.credentials.revoking import Revoker
from keyhatch.broker.keys.store import BROKER
from keyhatch.broker.protocol.credentials import Borrowed, unavailable
from keyhatch.broker.tasks import store as tasks
from keyhatch.broker.vault.client import Vault, configured
from keyhatch.config.policy import Policy
from keyhatch.config.problem import Problem
from keyhatch.config.settings.vault import LeaseSettings

log = logging.getLogger(__name__)


class CredentialService:
    def __init__(self, broker: Broker) -> None:
        settings, lease_settings = broker.settings, broker.settings.vault or LeaseSettings()
        self._broker = broker
        self._ledger = Ledger(lease_settings)
        self._known: tuple[Policy | None, dict[str, str]] = None, {}
        self.vault = Vault(settings.vault) if settings.vault else None
        self.revoker = Revoker(broker.database, self._ledger, self.vault, broker.background)
        providers = Providers(settings.proxy, lease_settings.timeout.total_seconds())
        folder = settings.policy if settings.policy.is_dir() else settings.policy.parent
        minter = Minter(
            broker.database, self._ledger, self.revoker, self.vault, providers, lease_settings, folder
        )
        self.lender = Lender(minter, broker.background)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """A stop revokes nothing: workers go on with their loans until a broker has minted anew."""
        self._broker.background.spawn(self.check_vault(self._broker.policy.current))
        try:
            yield
        finally:
            for lanes in (self.lender.minting, self.lender.renewing, self.revoker.lanes):
                await lanes.close()
            if self.vault:
                await asyncio.to_thread(self.vault.close)

    async def borrow(self, token: str, name: str) -> Borrowed:
        task, tool = await self._broker.database.reading(tasks.live_holder, token)
        policy = self._broker.policy.current
        if tool not in policy.tools or name not in policy.tools[tool].credentials:
            raise unavailable(name, f"is not used by any rule of {tool}")
        credential = policy.credentials[name]
        # The policy may have changed since the task began, and no longer admit what it was started with.
        if policy.tools[tool].unfit_param(task.params) or not credential.params <= task.params.keys():
            raise unavailable(name, "needs a param that this task lacks or that the policy no longer admits")
        return await self.lender.lend(Order(task, tool, name, credential, self._fingerprints()[name]))

    async def beat(self) -> None:
        if not (self.lender.idle and self.revoker.idle):
            await self._broker.database.writing(self._ledger.beat)

    async def upkeep(self) -> None:
        await self.lender.upkeep(frozenset(self._fingerprints().values()))

    async def sweep(self) -> None:
        await self.revoker.sweep(frozenset(self._fingerprints().values()))

    async def keep_login(self) -> None:
        if self.vault:
            await self.lender.renewing.run("", self.vault.login.keep)

    async def check_vault(self, policy: Policy) -> None:
        """Say at once what a first task would otherwise find out. Minting makes the same check."""
        findings: dict[str, list[str]] = {}
        for name, credential in policy.credentials.items():
            try:
                if source := credential.vault:
                    vault = configured(self.vault)
                    await self.lender.minting.run(
                        name, vault.rehearse_revocation, source, vault.role(name, source).namespace
                    )
            except Problem as problem:
                findings.setdefault(str(problem), []).append(name)
        for finding, names in findings.items():
            log.error("%s", message := f"Cannot use {', '.join(names)}: {finding}")
            await self._broker.database.writing(
                append, "vault_unusable", task=None, actor=BROKER, message=message
            )

    def _fingerprints(self) -> dict[str, str]:
        policy = self._broker.policy.current
        if self._known[0] is not policy:
            self._known = policy, {name: f"{name}:{c.fingerprint}" for name, c in policy.credentials.items()}
        return self._known[1]
