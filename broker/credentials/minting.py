"""Minting and renewing. All of it blocks, and runs in threads.

Before each step, the ledger is told what would have to be undone, and what could be said afterwards, if the
broker died during that step:

    step                if the answer is lost
    create a token      nobody has the token; it lapses                          expires
    read the secret     revoking the token should take the lease with it         unconfirmed
    exchange it         nobody has the provider's token; it lapses               expires
    lend it             the lease is revoked by its id, and then the token       revoked
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

import sqlalchemy as sa

from keyhatch.broker.credentials import exchanges, sources
from keyhatch.broker.credentials.ledger import Lease, Ledger, Undoing
from keyhatch.broker.credentials.loan import Loan, Term
from keyhatch.broker.credentials.order import Order
from keyhatch.broker.credentials.providers import ProviderError, Providers
from keyhatch.broker.credentials.revoking import Revoker
from keyhatch.broker.credentials.sources import Obtained
from keyhatch.broker.credentials.states import State
from keyhatch.broker.database import Database, now
from keyhatch.broker.vault.client import TaskToken, Vault, configured
from keyhatch.broker.vault.paths import Role
from keyhatch.broker.vault.transport import VaultError
from keyhatch.config.problem import Problem
from keyhatch.config.settings.vault import LeaseSettings


@dataclass(frozen=True, slots=True)
class Minter:
    database: Database
    ledger: Ledger
    revoker: Revoker
    vault: Vault | None
    providers: Providers
    settings: LeaseSettings
    folder: Path  # that `from_file` is relative to

    def mint(self, order: Order) -> Loan:
        """Raises `Refused` or `Problem`, having undone what it did or left that to the sweep."""
        role = None
        if source := order.credential.vault:
            role = configured(self.vault).role(order.name, source)
            configured(self.vault).rehearse_revocation(source, role.namespace)
        lost = Undoing(State.EXPIRES, expires_at=now() + self.settings.timeout + self.settings.token_ttl)
        with self.database.write() as connection:
            lease = self.ledger.begin(
                connection, order, role.namespace if role else None, lost if role else Undoing(State.FAILED)
            )
        with self.revoker.working_on(lease.id):
            return _Mint(self, order, lease).run(role)

    def renew(self, loan: Loan, task_ends: datetime) -> None:
        """Raises `Problem`. Neither the token nor the lease is taken past the end of the task."""
        token, start = loan.token, now()
        if loan.token_term.ends < task_ends:
            ttl = self.token_ttl(task_ends)
            granted = configured(self.vault).renew_token(token, ttl) if token else ttl
            loan.token_term = loan.token_term.renewed(start, granted)
        term, lease_id = loan.lease_term, loan.obtained.lease_id
        if token and term and lease_id and loan.obtained.renewable and term.ends < loan.token_term.ends:
            ttl = min(term.length, task_ends - start).total_seconds()
            loan.lease_term = term.renewed(start, configured(self.vault).renew_lease(token, lease_id, ttl))

    def read_again(self, loan: Loan) -> None:
        """For a static secret, which may have been rotated."""
        start = now()
        loan.fields = sources.attached_fields(loan.order.credential, self.read(loan.order, loan.token).fields)
        loan.reading_term = Term.of(start, self.settings.refresh.total_seconds())

    def read(self, order: Order, token: TaskToken | None) -> Obtained:
        if token and order.credential.vault:
            return sources.from_vault(
                configured(self.vault), token, order.credential.vault, order.task.params
            )
        return sources.from_this_machine(order.credential, order.task.params, self.folder)

    def token_ttl(self, task_ends: datetime) -> float:
        return min(self.settings.token_ttl, task_ends - now()).total_seconds()


class _Mint:
    def __init__(self, minter: Minter, order: Order, lease: Lease) -> None:
        self._minter = minter
        self._order = order
        self._lease = lease
        self._unanswered = False  # a step has been asked for, and its result is not yet in `_lease`

    def run(self, role: Role | None) -> Loan:
        try:
            return self._steps(role)
        except Exception as error:
            self._undo(error)
            raise

    def _steps(self, role: Role | None) -> Loan:
        minter, order, start = self._minter, self._order, now()
        ttl = minter.token_ttl(order.task.expires_at)
        token = self._create_token(role, ttl) if role else None
        asked = now()
        obtained = self._exchange(minter.read(order, token))
        self._unanswered = False
        lease_term = Term.of(asked, obtained.ttl) if obtained.ttl is not None else None
        expires_at = now() + lease_term.length if lease_term else None
        self._expect(outcome=obtained.outcome, lease_id=obtained.lease_id, expires_at=expires_at)
        if obtained.revoke:
            minter.revoker.remember(self._lease.id, obtained.revoke)
        fields = sources.attached_fields(order.credential, obtained.fields)
        self._commit(State.ACTIVE)
        return Loan(
            self._lease.id,
            order,
            token,
            replace(obtained, fields={}, revoke=None),
            fields,
            token_term=Term.of(start, token.ttl if token else ttl),
            lease_term=lease_term,
            reading_term=Term.of(asked, minter.settings.refresh.total_seconds()) if obtained.static else None,
            renew_at=start,
            promised=start,
        )

    def _create_token(self, role: Role, ttl: float) -> TaskToken:
        task, source = self._order.task, self._order.credential.vault
        assert source is not None
        self._unanswered = True
        vault = configured(self._minter.vault)
        token = vault.create_token(role, ttl, task=task.id, tool=self._order.tool, subject=task.subject)
        self._expect(outcome=sources.outcome_if_lost(source), accessor=token.accessor, expires_at=None)
        self._commit(State.MINTING)
        return token

    def _exchange(self, obtained: Obtained) -> Obtained:
        exchange, providers = self._order.credential.exchange, self._minter.providers
        if exchange is None:
            return obtained
        lifetime = exchanges.GITHUB_LIFETIME + 2 * self._minter.settings.timeout
        self._expect(outcome=State.EXPIRES, expires_at=now() + lifetime if exchange.github_app else None)
        self._unanswered = True
        self._commit(State.MINTING)
        return exchanges.exchange(providers, exchange, obtained.fields, self._order.task.params)

    def _expect(self, *, outcome: State, expires_at: datetime | None, **known: str | None) -> None:
        undoing = replace(self._lease.undoing, outcome=outcome, expires_at=expires_at, **known)
        self._lease = replace(self._lease, undoing=undoing)

    def _commit(self, state: State) -> None:
        with self._minter.database.write() as connection:
            self._lease = self._minter.ledger.advance(connection, self._lease, state)
        if self._lease.state is not state:
            raise Problem("the task ended while its credential was being minted")

    def _undo(self, error: Exception) -> None:
        in_doubt = error.in_doubt if isinstance(error, VaultError | ProviderError) else False
        known = isinstance(error, Problem | sa.exc.SQLAlchemyError)
        if self._unanswered and known and not in_doubt:
            self._expect(outcome=State.FAILED, expires_at=None)
        message = str(error) if isinstance(error, Problem) else type(error).__name__
        self._lease = replace(self._lease, state=State.REVOKING, error=message)
        with suppress(sa.exc.SQLAlchemyError):  # what is known here must be revoked even so
            self._commit(State.REVOKING)
        # Vault may still be at work on a read that was not answered, and a revocation that overtook it would
        # leak the lease. So that one waits for the sweep.
        if not in_doubt:
            self._minter.revoker.revoke(self._lease)
