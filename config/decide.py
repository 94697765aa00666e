"""The one function that says what becomes of a request. It reads nothing but its arguments."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from keyhatch.config import reasons
from keyhatch.config.conditions import Conditions
from keyhatch.config.conditions.body import Body, Unreadable
from keyhatch.config.matches import Matches, Rules, find_matches
from keyhatch.config.policy import Policy, Tool
from keyhatch.config.refusal import Refusal, Refused
from keyhatch.config.request import Request
from keyhatch.config.rules import AllowRule, DenyRule, Rule
from keyhatch.config.text import some
from keyhatch.config.verdict import Action, Allow, Grant, NeedsApproval, NeedsBody, Verdict

_GRAVITY = {action: rank for rank, action in enumerate(Action)}
_NEVER = frozenset({"TRACE", "TRACK", "CONNECT"})


def decide(policy: Policy, grant: Grant, request: Request) -> Verdict:
    tool = policy.tools.get(grant.tool)
    if tool is None or tool.unfit_param(grant.params):
        return reasons.outdated(grant.tool, tool, grant.params)
    if request.method in _NEVER:
        return reasons.never(request)
    try:
        return _Case(policy, tool, grant, request).verdict()
    except Refused as refused:
        return refused.refusal


def decide_tunnel(policy: Policy, grant: Grant, host: str, port: int) -> Allow | None:
    """An Allow if the tunnel is to be relayed unread. Otherwise each request in it is decided."""
    tool = policy.tools.get(grant.tool)
    if tool is None or tool.unfit_param(grant.params):
        return None
    rules = {rule.name: rule for rule in tool.passthrough_index.on(host, port)}
    denies = (rule for index in (policy.deny_index, tool.deny_index) for rule in index.on(host, port))
    if not rules or any(rule.scheme != "http" for rule in denies):
        return None
    return _allow(tool, "CONNECT", rules.values(), rules.values())


class _Case:
    """One request on its way to a verdict. A step that refuses it raises `Refused`."""

    __slots__ = ("_body", "_observing", "_params", "_policy", "_request", "_tool")

    def __init__(self, policy: Policy, tool: Tool, grant: Grant, request: Request) -> None:
        self._policy, self._tool, self._request, self._params = policy, tool, request, grant.params
        self._observing = grant.may_observe and tool.mode == "observe"
        self._body = Body(request)

    def verdict(self) -> Verdict:
        denies = self._denies()
        self._apply(rule for rule in denies if not rule.conditions)
        matches = find_matches(self._tool, self._request, self._params)
        if not (matches.split and matches.decoded) and not self._observing:
            return reasons.unmatched(self._tool, self._request, self._params, matches)
        if size := self._body_needed([*denies, *matches.concerned.values()]):
            return NeedsBody(size + 1)
        self._apply(denies)
        return self._with_approval(self._granted(matches), matches.concerned)

    def _denies(self) -> list[DenyRule]:
        request, params = self._request, self._params
        near = self._policy.deny_index.near(request) + self._tool.deny_index.near(request)
        caught = {rule.name: rule for rule, _ in near if rule.catches(request, params)}
        return [caught[name] for name in sorted(caught)]

    def _body_needed(self, rules: Iterable[Rule]) -> int:
        if self._request.body is not None or not self._request.has_body:
            return 0
        return max((rule.body_needed for rule in rules), default=0)

    def _apply(self, denies: Iterable[DenyRule]) -> None:
        for rule in denies:
            try:
                touched = rule.touches(self._body_for(rule, rule), self._params)
            except Unreadable as error:
                raise Refused(reasons.unreadable(self._tool, rule, error)) from None
            if touched:
                raise Refused(reasons.denied(self._tool, self._request, rule))

    def _body_for(self, rule: Rule, conditions: Conditions) -> Body:
        request = self._request
        whole = request.has_body and conditions.conditions and not conditions.git
        if whole and (not request.complete or len(request.body or b"") > rule.max_body):
            raise Refused(reasons.too_large(rule))
        return self._body

    def _granted(self, matches: Matches) -> Allow:
        try:
            return self._by_rules(matches)
        except Refused as refused:
            if not self._observing:
                raise
            return self._observed(matches, refused.refusal)

    def _by_rules(self, matches: Matches) -> Allow:
        if not (matches.split and matches.decoded):
            raise Refused(reasons.unmatched(self._tool, self._request, self._params, matches))
        concerned = matches.concerned
        unmet = self._unmet(concerned)
        granting = [self._granting(reading, concerned, unmet) for reading in matches.readings]
        credentials = [{rule.credential for rule in rules if rule.credential} for rules in granting]
        if credentials[0] != credentials[-1] or len(credentials[0]) > 1:
            raise Refused(reasons.ambiguous(self._tool, self._request))
        counted = [rule for name, rule in concerned.items() if name not in unmet]
        allow = _allow(
            self._tool, self._request.method, [rule for each in granting for rule in each], counted
        )
        operations = [name for rule in counted if rule.conditions for name in rule.operation(self._body)]
        return replace(allow, operation=some(operations, 20)) if operations else allow

    def _unmet(self, rules: Rules) -> dict[str, Refusal]:
        refusals = {name: self._objection(rule) for name, rule in rules.items() if rule.conditions}
        return {name: refusal for name, refusal in refusals.items() if refusal}

    def _objection(self, rule: AllowRule) -> Refusal | None:
        try:
            objection = rule.objection(self._body_for(rule, rule), self._params)
        except Unreadable as error:
            return reasons.unreadable(self._tool, rule, error)
        except Refused as refused:
            return refused.refusal
        return reasons.objected(self._tool, self._request, rule, objection) if objection else None

    def _granting(self, reading: Rules, concerned: Rules, unmet: dict[str, Refusal]) -> list[AllowRule]:
        """If any rule has a body condition, one must be met, even when the path is spelt to evade it."""
        if unmet:
            exact = {name for name, rule in reading.items() if rule.conditions}
            deciding = exact or {name for name, rule in concerned.items() if rule.conditions}
            if deciding <= unmet.keys():
                raise Refused(unmet[min(deciding)])
        return [rule for name, rule in reading.items() if name not in unmet]

    def _observed(self, matches: Matches, refusal: Refusal) -> Allow:
        """No credential, no private network and no opt-out: it gets only what an unknown request may."""
        tool, method, concerned = self._tool, self._request.method, matches.concerned
        limits = [*tool.own_limits, *(limit for name in concerned for limit in tool.rule_limits[name])]
        action = _gravest([Action.of(method), *(rule.action_for(method) for rule in concerned.values())])
        return Allow(refusal.rule, action=action, limits=tuple(dict.fromkeys(limits)), observed=True)

    def _with_approval(self, allow: Allow, concerned: Rules) -> Allow | NeedsApproval:
        method = self._request.method
        if asking := [rule for rule in concerned.values() if self._asks(rule)]:
            action = _gravest([allow.action, *(rule.action_for(method) for rule in asking)])
            return NeedsApproval(replace(allow, action=action), min(rule.name for rule in asking))
        if allow.observed and Action.of(method) in self._policy.approval_for:
            return NeedsApproval(allow, allow.rule)
        return allow

    def _asks(self, rule: AllowRule) -> bool:
        if rule.unless is None:
            return rule.asks_approval(self._request.method, self._policy.approval_for)
        try:
            return rule.unless.objection(self._body_for(rule, rule.unless), self._params) is not None
        except Unreadable as error:
            raise Refused(reasons.unreadable(self._tool, rule, error)) from None


def _allow(tool: Tool, method: str, granting: Collection[AllowRule], counted: Collection[AllowRule]) -> Allow:
    """What the `granting` rules give together, under the restrictions of all that are `counted`."""
    first = min(
        granting, key=lambda rule: (not rule.credential, not rule.conditions, rule.anonymous, rule.name)
    )
    keys = {limit.key: None for rule in counted for limit in tool.rule_limits[rule.name]}
    return Allow(
        rule=first.name,
        rules=tuple(sorted(rule.name for rule in counted)),
        action=_gravest([rule.action_for(method) for rule in counted]),
        credential=first.credential,
        networks=tuple({network: None for rule in granting for network in rule.networks}),
        limits=tuple(tool.limits[key] for key in sorted(keys)),
        unscannable_ok=all(rule.unscannable == "allow" for rule in counted),
        capture=max((rule.capture for rule in counted if rule.capture is not None), default=None),
        anonymous=all(rule.anonymous for rule in granting),
    )


def _gravest(actions: Iterable[Action]) -> Action:
    return max(actions, key=_GRAVITY.__getitem__)
