"""What is to be minted, and for whom."""

from dataclasses import dataclass

from keyhatch.broker.protocol.tasks import Task
from keyhatch.config.credential import Credential

type Borrower = tuple[str, str, str]
"""Task, tool and credential. Tools do not share a lease, so that Vault's audit log names the right one."""


@dataclass(frozen=True, slots=True)
class Order:
    task: Task
    tool: str
    name: str
    credential: Credential
    fingerprint: str  # of its name and definition

    @property
    def borrower(self) -> Borrower:
        return self.task.id, self.tool, self.name
