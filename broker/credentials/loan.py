"""A minted credential in its holder's memory, and the times that govern it."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta

from keyhatch.broker.credentials.order import Order
from keyhatch.broker.credentials.sources import Obtained
from keyhatch.broker.vault.client import TaskToken
from keyhatch.config.secret import Secret

_LONGEST_MARGIN = timedelta(seconds=5)
_SHORTEST_PAUSE = timedelta(seconds=0.5)


@dataclass(frozen=True, slots=True)
class Term:
    """A time to live. It is counted from before the call that granted it, so it never ends too late."""

    ends: datetime
    length: timedelta  # as first granted; a renewal that falls short of it is near a cap

    @classmethod
    def of(cls, start: datetime, seconds: float) -> "Term":
        return cls(start + timedelta(seconds=seconds), timedelta(seconds=seconds))

    def renewed(self, start: datetime, seconds: float) -> "Term":
        granted = timedelta(seconds=seconds)
        return Term(start + granted, max(self.length, granted))

    def usable_until(self, task_ends: datetime) -> datetime:
        """A request needs a moment to reach its origin, so the last tenth is not lent."""
        return task_ends if self.ends >= task_ends else self.ends - min(self.length / 10, _LONGEST_MARGIN)

    def waning(self, now: datetime, task_ends: datetime) -> bool:
        """Renewal begins when a third has passed, so a term gets this far only if it cannot be renewed."""
        return self.ends < task_ends and self.ends - now < self.length / 3


@dataclass(slots=True)
class Loan:
    lease: int
    order: Order
    token: TaskToken | None
    obtained: Obtained
    fields: Mapping[str, Secret]
    token_term: Term  # with no Vault token, it still bounds what a worker is promised
    lease_term: Term | None
    reading_term: Term | None  # of a static secret, until it must be read again
    renew_at: datetime
    promised: datetime  # the latest that any worker may attach it

    @property
    def ends(self) -> datetime:
        return min(term.ends for term in (self.token_term, self.lease_term) if term)

    def usable_until(self, task_ends: datetime) -> datetime:
        return min(term.usable_until(task_ends) for term in self._terms())

    def waning(self, now: datetime, task_ends: datetime) -> bool:
        return any(term.waning(now, task_ends) for term in self._terms())

    def schedule(self, now: datetime) -> None:
        self.renew_at = now + max((self.ends - now) / 3, _SHORTEST_PAUSE)

    def _terms(self) -> list[Term]:
        return [term for term in (self.token_term, self.lease_term, self.reading_term) if term]
