"""Answering workers, and keeping this broker's loans alive."""

import asyncio
import logging
from collections.abc import Collection
from datetime import datetime

import sqlalchemy as sa

from keyhatch.broker.background import Background
from keyhatch.broker.credentials.lanes import Lanes
from keyhatch.broker.credentials.loan import Loan
from keyhatch.broker.credentials.minting import Minter
from keyhatch.broker.credentials.order import Borrower, Order
from keyhatch.broker.credentials.states import State
from keyhatch.broker.credentials.tables import leases
from keyhatch.broker.database import now
from keyhatch.broker.protocol.credentials import Borrowed, unavailable
from keyhatch.broker.protocol.tasks import TaskState
from keyhatch.broker.tasks.tables import tasks
from keyhatch.broker.vault.transport import VaultError
from keyhatch.config.problem import Problem
from keyhatch.config.refusal import Refusal, Refused

log = logging.getLogger(__name__)

_PAUSE_AFTER_FAILURE = 1.0  # seconds for which it is the answer, so that retries cannot flood Vault
_BATCH = 500


class Lender:
    def __init__(self, minter: Minter, background: Background) -> None:
        self._minter = minter
        self._database = minter.database
        self._background = background
        self._loans: dict[int, Loan] = {}  # all that workers may be attaching
        self._newest: dict[Borrower, Loan] = {}  # those that are still lent and renewed
        self._refreshing: dict[Borrower, asyncio.Task[Loan | Refusal]] = {}
        self._renewing: set[int] = set()
        self.minting, self.renewing = Lanes("mint"), Lanes("renew")

    @property
    def idle(self) -> bool:
        return not self._loans

    async def lend(self, order: Order) -> Borrowed:
        """Raises `Refused`. It waits for Vault only if there is nothing usable to lend meanwhile."""
        task_ends, loan = order.task.expires_at, self._current(order)
        if loan is None or loan.usable_until(task_ends) <= now():
            outcome = await asyncio.shield(self._refresh_once(order))
            if isinstance(outcome, Refusal):
                raise Refused(outcome)
            loan = outcome
        elif loan.waning(now(), task_ends):
            self._refresh_once(order)
        if (until := loan.usable_until(task_ends)) <= now() or loan.order.fingerprint != order.fingerprint:
            raise unavailable(order.name, "lapsed before it could be used", retry_after=1)
        loan.promised = max(loan.promised, until)
        fields = {name: value.reveal() for name, value in loan.fields.items()}
        return Borrowed(
            fields=fields,
            fingerprint=order.credential.fingerprint,
            usable_for=(until - now()).total_seconds(),
        )

    async def upkeep(self, fingerprints: Collection[str]) -> None:
        """Retire the loans that have run their course, and start to renew those that are due."""
        moment = now()
        if over := [loan for loan in self._loans.values() if self._is_over(loan, moment, fingerprints)][
            :_BATCH
        ]:
            for loan in over:
                self._stop_lending(loan)
            await self._database.writing(self._minter.ledger.retire, [loan.lease for loan in over])
            for loan in over:
                self._loans.pop(loan.lease, None)
        newest = self._newest.values()
        due = [loan for loan in newest if loan.renew_at <= moment and loan.lease not in self._renewing][
            :_BATCH
        ]
        ends = await self._database.reading(_task_ends, [loan.lease for loan in due]) if due else {}
        for loan in due:
            if loan.lease in ends:
                self._renewing.add(loan.lease)
                self._background.spawn(self._renew(loan, ends[loan.lease]))
            else:
                self._stop_lending(loan)

    def forget(self, task: str) -> None:
        """Its leases are revoked from the ledger, once every worker has cut it off."""
        for loan in [loan for loan in self._loans.values() if loan.order.task.id == task]:
            self._stop_lending(loan)
            del self._loans[loan.lease]

    def _is_over(self, loan: Loan, moment: datetime, fingerprints: Collection[str]) -> bool:
        if loan.order.fingerprint not in fingerprints:
            return True
        lent = self._newest.get(loan.order.borrower) is loan
        return moment >= (max(loan.ends, loan.promised) if lent else loan.promised)

    def _current(self, order: Order) -> Loan | None:
        loan = self._newest.get(order.borrower)
        return loan if loan and loan.order.fingerprint == order.fingerprint and loan.ends > now() else None

    def _stop_lending(self, loan: Loan) -> None:
        if self._newest.get(loan.order.borrower) is loan:
            del self._newest[loan.order.borrower]

    def _refresh_once(self, order: Order) -> asyncio.Task[Loan | Refusal]:
        if order.borrower not in self._refreshing:
            self._refreshing[order.borrower] = self._background.spawn(self._refresh(order))
        return self._refreshing[order.borrower]

    async def _refresh(self, order: Order) -> Loan | Refusal:
        pause = _PAUSE_AFTER_FAILURE
        try:
            loan = await self._extended(order) or await self._minted(order)
            pause = 0
            return loan
        except Refused as refused:
            return refused.refusal
        except Problem as problem:
            log.warning("cannot obtain %s for the task %s: %s", order.name, order.task.id, problem)
            return unavailable(
                order.name, "could not be obtained; the broker's log says why", retry_after=1
            ).refusal
        finally:
            if pause:
                asyncio.get_running_loop().call_later(pause, self._refreshing.pop, order.borrower)
            else:
                del self._refreshing[order.borrower]

    async def _extended(self, order: Order) -> Loan | None:
        """The loan that there is, if renewing it or reading it again makes it last."""
        if (loan := self._current(order)) is None:
            return None
        task_ends = order.task.expires_at
        if loan.token_term.waning(now(), task_ends):
            await self._renew(loan, task_ends)
        if loan.reading_term and loan.reading_term.waning(now(), task_ends) and self._current(order) is loan:
            await self.minting.run(order.name, self._minter.read_again, loan)
        return loan if self._current(order) is loan and not loan.waning(now(), task_ends) else None

    async def _minted(self, order: Order) -> Loan:
        loan = await self.minting.run(order.name, self._minter.mint, order)
        loan.schedule(now())
        self._loans[loan.lease] = self._newest[order.borrower] = loan
        return loan

    async def _renew(self, loan: Loan, task_ends: datetime) -> None:
        try:
            await self.renewing.run(loan.order.name, self._minter.renew, loan, task_ends)
        except VaultError as error:
            log.warning("cannot renew %s for the task %s: %s", loan.order.name, loan.order.task.id, error)
            if "invalid accessor" in str(error):
                self._stop_lending(loan)
        finally:
            loan.schedule(now())
            self._renewing.discard(loan.lease)


def _task_ends(connection: sa.Connection, ids: Collection[int]) -> dict[int, datetime]:
    """For those of the leases that are active, and whose tasks are."""
    query = sa.select(leases.c.id, tasks.c.expires_at).join(tasks, tasks.c.id == leases.c.task)
    live = leases.c.state == State.ACTIVE, tasks.c.state == TaskState.ACTIVE, tasks.c.expires_at > now()
    return {row.id: row.expires_at for row in connection.execute(query.where(leases.c.id.in_(ids), *live))}
