"""Keeps secrets from leaving the sandbox, and credentials from entering it.

`Redaction` holds the values that each task must never send or see. For each request it makes a `Screen`,
which edits the heads and sends the bodies through the scanner. A request is searched for those values and for
well-known formats. A response is searched only for the values, and only if it comes from a credential's host.
"""

import re
from collections import Counter
from collections.abc import Iterable

from keyhatch.addons.redaction.screen import Screen
from keyhatch.addons.redaction.terms import Terms
from keyhatch.addons.scanner.stream import Scanner
from keyhatch.addons.scanner.tokens import tokens_of
from keyhatch.addons.scanner.values import Value, Values
from keyhatch.config.patterns import builtin_patterns
from keyhatch.config.policy import Policy
from keyhatch.config.request import Request
from keyhatch.config.secret import Secret
from keyhatch.config.verdict import Allow, Grant

TASK_TOKEN = "task-token"
"""The name under which a task's own tokens are learnt. Any other name is a credential's."""

_MOST_VALUES = 256  # of one credential in one task; the oldest goes first
_URL_SIGNATURE = re.compile(r"([?&](?:x-amz-|x-goog-)?(?:sig|signature|security-token)=)([\w%+/=.~-]+)", re.I)


class _Task:
    __slots__ = ("by_name", "values")

    def __init__(self) -> None:
        self.by_name: dict[str, dict[Secret, Value]] = {}
        self.values = Values()


class Redaction:
    def __init__(self) -> None:
        self._policy: Policy | None = None
        self._tokens = tokens_of(builtin_patterns())
        self._tasks: dict[str, _Task] = {}
        self._everyones = Values()
        self._holders: Counter[Value] = Counter()

    def use(self, policy: Policy) -> None:
        self._policy = policy
        self._tokens = tokens_of(policy.patterns.regexes)

    def learn(self, task: str, name: str, values: Iterable[Secret]) -> None:
        """Earlier values stay known: an origin may echo one long after it was replaced."""
        held = self._task(task)
        learnt = held.by_name.setdefault(name, {})
        for secret in values:
            if secret not in learnt:
                learnt[secret] = Value(name if name == TASK_TOKEN else f"credential:{name}", secret)
                held.values.add(learnt[secret])
                self._hold(learnt[secret])
            if len(learnt) > _MOST_VALUES:
                oldest = learnt.pop(next(iter(learnt)))
                held.values.remove(oldest)
                self._let_go(oldest)

    def forget(self, task: str) -> None:
        """Screens that are still open keep what they know."""
        if held := self._tasks.pop(task, None):
            for learnt in held.by_name.values():
                for value in learnt.values():
                    self._let_go(value)

    def mask(self, text: str, task: str | None = None) -> str:
        """For logs and records, so no exception applies. Without a live task, every task's values count."""
        held = self._tasks.get(task) if task else None
        scanner = Scanner(self._tokens, held.values if held else self._everyones)
        masked = scanner.mask(text.encode(errors="surrogatepass")).decode(errors="replace")
        return _URL_SIGNATURE.sub(lambda match: match[1] + "*" * len(match[2]), masked)

    def screen(self, task: str, grant: Grant, request: Request, allow: Allow) -> Screen:
        if not self._policy:
            raise RuntimeError("no policy has been loaded")
        held = self._task(task)
        terms = Terms.of(self._policy, grant, request, allow, held.by_name)
        return Screen(terms, self._tokens, held.values)

    def _task(self, task: str) -> _Task:
        if task not in self._tasks:
            self._tasks[task] = _Task()
        return self._tasks[task]

    def _hold(self, value: Value) -> None:
        self._holders[value] += 1
        if self._holders[value] == 1:
            self._everyones.add(value)

    def _let_go(self, value: Value) -> None:
        self._holders[value] -= 1
        if not self._holders[value]:
            del self._holders[value]
            self._everyones.remove(value)
