"""A tool, as the proxy applies it."""

from collections.abc import Mapping
from datetime import timedelta
from functools import cached_property

from keyhatch.config.globs import NamePattern, Params, fits
from keyhatch.config.index import Index
from keyhatch.config.limits import Limit
from keyhatch.config.memo import Memo
from keyhatch.config.overlap import narrowest
from keyhatch.config.rules import AllowRule, DenyRule
from keyhatch.config.schema import ToolSpec, ToolUse
from keyhatch.config.verdict import Action, Allow

type Names = tuple[str, ...]

DEFAULT_MAX_TTL = timedelta(hours=1)

_REMEMBERED = 2**14  # combinations of one tool's rules


class Tool:
    """A tool together with those that it uses. Where they differ, the strictest holds."""

    def __init__(self, name: str, specs: Mapping[str, ToolSpec]) -> None:
        self._specs = specs
        self.members = members_of(name, specs)
        parts = [specs[member] for member in self.members]
        self.name = name
        self.description = specs[name].description
        self.mode = specs[name].mode
        self.secrets = "block" if any(part.secrets == "block" for part in parts) else "redact"
        self.max_ttl = min((part.max_ttl for part in parts if part.max_ttl), default=DEFAULT_MAX_TTL)
        self.max_refusals = min((part.max_refusals for part in parts if part.max_refusals), default=None)
        self.params: Mapping[str, NamePattern] = {
            param: narrowest([part.params[param] for part in parts if param in part.params])
            for each in parts
            for param in each.params
        }
        self.own_rules, self.own_denies = specs[name].allow, specs[name].deny
        self.rules = tuple(rule for part in parts for rule in part.allow)
        self.denies = tuple(rule for part in parts for rule in part.deny)
        self.credentials = frozenset(rule.credential for rule in self.rules if rule.credential)
        self.own_limits = tuple(specs[name].ceilings(name, f"{name}/limits"))
        self._combined = Memo(self._combine, _REMEMBERED)

    @cached_property
    def rule_limits(self) -> Mapping[str, tuple[Limit, ...]]:
        """By a rule's name: its own limits, and those of every tool by way of which it is used."""
        limits = {rule.name: rule.own_limits for rule in self.rules}
        for member in self.members:
            if ceilings := tuple(self._specs[member].ceilings(member, f"{member}/limits")):
                for used in members_of(member, self._specs):
                    limits.update(
                        {rule.name: limits[rule.name] + ceilings for rule in self._specs[used].allow}
                    )
        return limits

    @cached_property
    def limits(self) -> Mapping[str, Limit]:
        """Every limit, by its key."""
        listed = [*self.own_limits, *(limit for limits in self.rule_limits.values() for limit in limits)]
        return {limit.key: limit for limit in sorted(listed, key=lambda limit: -limit.amount)}

    @cached_property
    def allow_index(self) -> Index[AllowRule]:
        return Index(self.rules)

    @cached_property
    def deny_index(self) -> Index[DenyRule]:
        return Index(self.denies)

    @cached_property
    def credential_index(self) -> Index[AllowRule]:
        return Index(rule for rule in self.rules if rule.credential)

    @cached_property
    def passthrough_index(self) -> Index[AllowRule]:
        return Index(rule for rule in self.rules if rule.passthrough)

    @cached_property
    def _by_name(self) -> Mapping[str, AllowRule]:
        return {rule.name: rule for rule in self.rules}

    def combine(self, method: str, granting: Names, counted: Names) -> Allow:
        """What the `granting` rules give together, under the restrictions of all that are `counted`."""
        return self._combined[method, granting, counted]

    def _combine(self, key: tuple[str, Names, Names]) -> Allow:
        method, granting, counted = key
        givers, rules = ([self._by_name[name] for name in names] for names in (granting, counted))
        if len({rule.credential for rule in givers} - {None}) > 1:
            raise AssertionError("the loader refuses two credentials for one request")
        first = min(givers, key=lambda r: (not r.credential, not r.conditions, r.anonymous, r.name))
        keys = {limit.key for name in counted for limit in self.rule_limits[name]}
        return Allow(
            rule=first.name,
            rules=tuple(sorted(counted)),
            action=Action.gravest(rule.action_for(method) for rule in rules),
            credential=first.credential,
            networks=tuple({network: None for rule in givers for network in rule.networks}),
            limits=tuple(self.limits[key] for key in sorted(keys)),
            unscannable_ok=all(rule.unscannable == "allow" for rule in rules),
            capture=max((rule.capture for rule in rules if rule.capture is not None), default=None),
            anonymous=all(rule.anonymous for rule in givers),
        )

    def unfit_param(self, params: Params) -> str | None:
        for name, pattern in self.params.items():
            if name not in params or not fits(pattern.text, params[name]):
                return name
        return None


def members_of(name: str, specs: Mapping[str, ToolSpec]) -> list[str]:
    """A tool and all that it uses, directly or not."""
    members = [name]
    for member in members:
        used = (use.tool for use in specs[member].use if isinstance(use, ToolUse))
        members += [tool for tool in dict.fromkeys(used) if tool not in members]
    return members
