"""Finds the few rules that could concern a request, however many there are."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain

from keyhatch.config.globs import PathPattern
from keyhatch.config.names import HostPattern, patterns_over
from keyhatch.config.paths import Segments
from keyhatch.config.request import Request
from keyhatch.config.rules import Rule

type Entry[R] = tuple[R, PathPattern]


@dataclass(slots=True)
class _Branch[R]:
    """The patterns whose literal beginning ends here."""

    entries: list[Entry[R]] = field(default_factory=list)
    children: dict[str, "_Branch[R]"] = field(default_factory=dict)

    def add(self, prefix: Segments, entry: Entry[R]) -> None:
        branch = self
        for segment in prefix:
            branch = branch.children.setdefault(segment, _Branch())
        branch.entries.append(entry)

    def along(self, segments: Segments) -> list[Entry[R]]:
        found, branch = [*self.entries], self
        for segment in segments:
            if (child := branch.children.get(segment)) is None:
                break
            found += child.entries
            branch = child
        return found

    def below(self, segments: Segments) -> Iterator[Entry[R]]:
        branch = self
        for segment in segments:
            branch = branch.children.get(segment) or _Branch()
        pending = list(branch.children.values())
        while pending:
            yield from (branch := pending.pop()).entries
            pending += branch.children.values()


class Index[R: Rule]:
    """By host, then port, then the literal segments with which a path pattern begins."""

    def __init__(self, rules: Iterable[R]) -> None:
        self._hosts: dict[str, dict[int | None, _Branch[R]]] = {}
        self._rules: dict[tuple[str, int | None], list[R]] = {}
        for rule in rules:
            for host in dict.fromkeys(rule.endpoints):
                self._rules.setdefault((host.name, host.port), []).append(rule)
                root = self._hosts.setdefault(host.name, {}).setdefault(host.port, _Branch())
                for pattern in rule.paths:
                    root.add(pattern.prefix, (rule, pattern))
        self._has_wildcards = any(name.startswith("*") for name in self._hosts)

    def near(self, request: Request) -> list[Entry[R]]:
        """Each pattern for the request's host that might match its path. One may be listed twice."""
        found: list[Entry[R]] = []
        for name in self._names(request.host):
            for port, root in self._hosts[name].items() if name in self._hosts else ():
                if port is None or port == request.port:
                    for reading in request.readings.lax:
                        found += root.along(reading)
        return found

    def on(self, host: str, port: int) -> Iterator[R]:
        """Every rule for a host."""
        for name in self._names(host):
            yield from self._rules.get((name, port), ())
            yield from self._rules.get((name, None), ())

    def over(self, host: HostPattern, pattern: PathPattern) -> Iterator[tuple[R, HostPattern, PathPattern]]:
        """Each pattern that might share a path with this one, on a host at least as wide as this one."""
        for name in self._names(host.name):
            for port, root in self._hosts.get(name, {}).items():
                if port is None or host.port in (port, None):
                    entries = chain(root.along(pattern.prefix), root.below(pattern.prefix))
                    yield from ((rule, HostPattern(name, port), path) for rule, path in entries)

    def _names(self, host: str) -> list[str]:
        return patterns_over(host) if self._has_wildcards else [host]
