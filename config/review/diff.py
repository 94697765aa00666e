"""What a change to a policy lets a sandbox do that it could not, and the other way round.

`suspects` proves what it can. For the rest, made-up requests are put to both policies. One that gets further
under the later policy is the example; if none does, the change is reported as one that cannot be told.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from ipaddress import ip_network
from itertools import groupby, islice, product
from typing import Literal

from keyhatch.config.globs import NamePattern, Params, fits
from keyhatch.config.names import HostPattern, authority
from keyhatch.config.policy import Policy
from keyhatch.config.review import samples
from keyhatch.config.review.outcome import Outcome, Probe, with_content_type
from keyhatch.config.review.suspects import Suspect, suspects
from keyhatch.config.review.terms import Gain, global_gains, tool_gains, wider_params
from keyhatch.config.review.view import View
from keyhatch.config.rules import EVERY_PATH, DenyRule
from keyhatch.config.scope import Scope
from keyhatch.config.text import some

type Direction = Literal["widening", "unknown", "narrowing"]

_MOST_PROBES = 600  # for one suspect
_MOST_SUSPECTS = 200  # of one rule, that are probed

# What a request gains, and the same the other way round.
_WORDS = {
    "request": ("now allowed", "now refused"),
    "approval": ("no longer needs approval", "now needs approval"),
    "passthrough": ("now relayed unread", "now inspected"),
    "credential": ("now sent with another credential, or none", ""),
    "networks": ("may now reach private addresses", "may no longer reach some private addresses"),
    "scanning": ("may now carry a body that cannot be scanned", "must now be scannable"),
    "cookies": ("may now carry cookies", "may no longer carry cookies"),
    "action": ("no longer counts as a payment", "now counts as a payment"),
}


@dataclass(frozen=True, slots=True)
class Example:
    request: Probe
    old: Outcome
    new: Outcome


@dataclass(frozen=True, slots=True)
class Change:
    direction: Direction
    tool: str | None
    kind: str
    rule: str | None
    summary: str
    example: Example | None = None


def diff(old: Policy, new: Policy) -> list[Change]:
    """Widenings first. Empty if the two mean the same."""
    changes = [*_changes(old, new, backwards=False), *_changes(new, old, backwards=True)]
    return sorted(changes, key=lambda change: ("widening", "unknown", "narrowing").index(change.direction))


def _changes(before: Policy, after: Policy, *, backwards: bool) -> Iterator[Change]:
    """Going backwards, a gain is a narrowing."""
    gains: list[tuple[str | None, Gain]] = [(None, gain) for gain in global_gains(before, after)]
    for name in sorted(after.tools):
        views = View(before, name), View(after, name)
        yield from _Search(*views, backwards).changes()
        gains += [(name, gain) for gain in tool_gains(*views)]
    for tool, gain in gains:
        if not backwards:
            yield Change("widening" if gain.certain else "unknown", tool, gain.kind, None, gain.forwards)
        elif gain.backwards:
            yield Change("narrowing", tool, gain.kind, None, gain.backwards)


class _Search:
    def __init__(self, before: View, after: View, backwards: bool) -> None:
        self._before, self._after, self._backwards = before, after, backwards
        self._tool = after.tool.name
        self._params = self._common_params()
        self._shown: set[tuple[str, str, str]] = set()

    def changes(self) -> Iterator[Change]:
        yield from self._observing()
        yield from self._params_widened()
        found = sorted(suspects(self._before, self._after), key=lambda suspect: suspect.rule)
        for rule, group in groupby(found, key=lambda suspect: suspect.rule):
            yield from self._of_rule(rule, list(group))

    def _common_params(self) -> Params:
        """Values that both policies take, where there are any."""
        values = {}
        for name in {**self._before.params, **self._after.params}:
            patterns = [view.params[name] for view in (self._after, self._before) if name in view.params]
            choices = [samples.literal(pattern.text, "mine") for pattern in patterns]
            shared = (value for value in choices if all(fits(pattern.text, value) for pattern in patterns))
            values[name] = next(shared, choices[0])
        return values

    def _of_rule(self, rule: str, group: list[Suspect]) -> Iterator[Change]:
        proven: dict[str, list[tuple[Suspect, Example]]] = {}
        for suspect in group[:_MOST_SUSPECTS]:
            if found := self._example(suspect, self._params):
                proven.setdefault(found[0], []).append((suspect, found[1]))
        for kind, pairs in proven.items():
            if change := self._change(kind, rule, _describe([suspect for suspect, _ in pairs]), pairs[0][1]):
                yield change
        if not proven and not self._backwards:
            yield Change(
                "unknown",
                self._tool,
                "request",
                rule,
                f"cannot tell whether more is allowed of {_describe(group)}",
            )

    def _change(self, kind: str, rule: str | None, what: str, example: Example) -> Change | None:
        """None if the same has been said of another rule, as happens when a rule is renamed or moved."""
        key, words = (kind, what, str(example.request)), _WORDS[kind][self._backwards]
        if key in self._shown or not words:
            return None
        self._shown.add(key)
        if self._backwards:
            flipped = replace(example, old=example.new, new=example.old)
            return Change("narrowing", self._tool, kind, rule, f"{words}: {what}", flipped)
        return Change("widening", self._tool, kind, rule, f"{words}: {what}", example)

    def _example(self, suspect: Suspect, params: Params) -> tuple[str, Example] | None:
        """A request that was refused is the better example, so the search goes on after a lesser gain."""
        lesser = None
        for probe, observing in islice(product(self._probes(suspect, params), self._modes()), _MOST_PROBES):
            old, new = (
                probe.outcome(view.policy, may_observe=observing) for view in (self._before, self._after)
            )
            if (kind := gained(old, new)) == "request":
                return kind, Example(probe, old, new)
            lesser = lesser or (kind and (kind, Example(probe, old, new)))
        return lesser or None

    def _modes(self) -> tuple[bool, ...]:
        return (False, True) if self._after.observes else (False,)

    def _probes(self, suspect: Suspect, params: Params) -> Iterator[Probe]:
        scopes, method = (suspect.granted, suspect.restricted), suspect.method
        beside = islice(self._after.allows_beside(suspect.granted, method), 20)
        rules = [
            *(scope.rule for scope in scopes),
            *(scope.rule for scope in beside if scope.rule.conditions),
        ]
        bodies = samples.bodies(rules, method, params)
        for url in samples.urls(*scopes, params):
            for body in bodies:
                yield Probe(self._tool, params, method, url, with_content_type({}, body), body)

    def _observing(self) -> Iterator[Change]:
        before, after = self._before, self._after
        laxer = before.observes and not before.policy.approval_for <= after.policy.approval_for
        if after.observes and (laxer or not before.observes):
            rule = DenyRule(host=(HostPattern("*"),))
            anywhere = Scope(rule, rule.host[0], EVERY_PATH, {})
            tries = (
                self._example(Suspect("", m, anywhere, anywhere), self._params)
                for m in ("GET", "POST", "DELETE")
            )
            words = (
                "in observe mode, forwards what no rule allows",
                "forwards less in observe mode, or has left it",
            )
            yield self._whole_tool("observe", words, next(filter(None, tries), None))

    def _params_widened(self) -> Iterator[Change]:
        for name, old, new in wider_params(self._before, self._after):
            params = {**self._params, name: _outside(old, new)}
            scopes = islice(self._after.allows, _MOST_SUSPECTS)
            tries = (self._example(Suspect("", min(s.methods), s, s), params) for s in scopes if s.methods)
            words = (
                f"the param `{name}` takes more values: {old} is now {new}",
                f"the param `{name}` takes fewer values: {new} is now {old}",
            )
            yield self._whole_tool("params", words, next(filter(None, tries), None))

    def _whole_tool(self, kind: str, words: tuple[str, str], found: tuple[str, Example] | None) -> Change:
        example = found[1] if found else None
        if self._backwards:
            flipped = example and replace(example, old=example.new, new=example.old)
            return Change("narrowing", self._tool, kind, None, words[1], flipped)
        return Change("widening" if example else "unknown", self._tool, kind, None, words[0], example)


def gained(old: Outcome, new: Outcome) -> str | None:
    """The first way in which a request gets further than it did."""
    if new.decision == "deny":
        return None
    tests = {
        "request": old.decision == "deny",
        "approval": old.decision == "approval" != new.decision,
        "passthrough": new.passthrough > old.passthrough,
        "credential": new.credential != old.credential,
        "networks": not all(any(_inside(n, o) for o in old.networks) for n in new.networks),
        "scanning": new.unscannable_ok > (old.unscannable_ok or old.passthrough),
        "cookies": new.anonymous < old.anonymous,
        "action": old.action == "payment" != new.action,
    }
    return next((kind for kind, holds in tests.items() if holds), None)


def _inside(narrow: str, wide: str) -> bool:
    return all(ip_network(narrow)[end] in ip_network(wide) for end in (0, -1))


def _outside(old: NamePattern, new: NamePattern) -> str:
    values = [samples.literal(new.text.replace("**", deep)) for deep in ("*", "*/*", "*/*/*")]
    return next((value for value in values if not fits(old.text, value)), values[0])


def _describe(group: list[Suspect]) -> str:
    methods: dict[str, list[str]] = {}
    for suspect in group:
        scopes = (suspect.restricted, suspect.granted)
        host = min((scope.host for scope in scopes), key=lambda host: (host.is_wildcard, -len(host.name)))
        path = max((scope.path.text for scope in scopes), key=lambda text: len(text.replace("*", "")))
        methods.setdefault(f"{authority(host.name, host.port, 443)}{path}", []).append(suspect.method)
    return some((f"{_verbs(each)} {where}" for where, each in methods.items()), 4)


def _verbs(methods: list[str]) -> str:
    named = dict.fromkeys(method for method in methods if method != "HEAD" or "GET" not in methods)
    return "/".join(named) if len(named) < 8 else "any method on"
