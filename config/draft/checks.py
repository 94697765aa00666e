"""What must hold between the parts of a policy, once each part is valid on its own."""

from collections.abc import Iterator

from keyhatch.config.draft.notes import Notes
from keyhatch.config.draft.preset_use import goes_to
from keyhatch.config.files.faults import Fault
from keyhatch.config.globs import params_in
from keyhatch.config.index import Index
from keyhatch.config.names import HostPattern
from keyhatch.config.overlap import common_host
from keyhatch.config.policy import Policy
from keyhatch.config.rules import AllowRule, DenyRule, Rule
from keyhatch.config.scope import Scope, overlaps, scopes_of
from keyhatch.config.suffixes import is_public_suffix
from keyhatch.config.text import some, suggestion
from keyhatch.config.tool import Tool
from keyhatch.config.verdict import Action

type _Complaint = tuple[Rule, str, str]  # the rule, its key, and what is wrong


def check_policy(policy: Policy, notes: Notes) -> Iterator[Fault]:
    for rule, key, message in _complaints(policy, notes):
        yield notes.rules[rule.name].at(key).fault(message)
    for name, credential in policy.credentials.items():
        for message in _too_wide(credential.hosts):
            yield notes.credentials[name].at("hosts").fault(message)


def _complaints(policy: Policy, notes: Notes) -> Iterator[_Complaint]:
    for deny in policy.denies:
        if _params_of(deny):
            yield deny, "", "a deny rule for every tool cannot use a param. Move it into the tool"
    for tool in policy.tools.values():
        for rule in tool.own_rules:
            yield from ((rule, "host", message) for message in _too_wide(rule.host))
            yield from _credential(policy, notes, rule)
        if notes.incomplete.isdisjoint(tool.members):
            undeclared = list(_undeclared_params(policy, tool))
            yield from undeclared or _two_credentials(tool)
        yield from _passthrough(policy, tool)


def _too_wide(hosts: tuple[HostPattern, ...]) -> Iterator[str]:
    for host in hosts:
        if host.name.startswith("*.") and is_public_suffix(host.name[2:]):
            yield f"{host.name[2:]} is a public suffix, under which anyone can register. Name a domain in it"


def _credential(policy: Policy, notes: Notes, rule: AllowRule) -> Iterator[_Complaint]:
    if (name := rule.credential) is None:
        return
    if name not in notes.credentials:
        yield (
            rule,
            "credential",
            f"there is no credential `{name}`. {suggestion(name, notes.credentials)}",
        )
    credential = policy.credentials.get(name)
    if credential and (strangers := [host for host in rule.host if not goes_to(credential, host)]):
        hosts = some(credential.hosts) or "no host"
        yield rule, "credential", f"`{name}` goes only to {hosts}. Add {some(strangers)} to its `hosts`"


def _params_of(rule: Rule) -> frozenset[str]:
    in_paths = frozenset(name for path in rule.paths for name in path.params)
    if not (rule.query or rule.body_needed):
        return in_paths
    return in_paths | params_in(
        rule.model_dump_json(include={"query", "body", "git", "graphql", "mcp", "approval"})
    )


def _undeclared_params(policy: Policy, tool: Tool) -> Iterator[_Complaint]:
    for rule in (*tool.own_rules, *tool.own_denies):
        for name in sorted(_params_of(rule) - tool.params.keys()):
            advice = suggestion(name, tool.params) if tool.params else "Declare it under `params`."
            yield rule, "", f"{tool.name} has no param `{name}`. {advice}"
    for rule in tool.own_rules:
        if credential := policy.credentials.get(rule.credential or ""):
            for name in sorted(credential.params - tool.params.keys()):
                yield (
                    rule,
                    "credential",
                    f"`{rule.credential}` needs the param `{name}`. Declare it in {tool.name}",
                )


def _two_credentials(tool: Tool) -> Iterator[_Complaint]:
    if len(tool.credentials) < 2:
        return
    rules = [rule for rule in tool.rules if rule.credential]
    indexes = {name: Index(rule for rule in rules if rule.credential == name) for name in tool.credentials}
    reported = set[str]()
    for rule in rules:
        rivals = [index for name, index in sorted(indexes.items()) if name != rule.credential]
        if (other := _rival(tool, rule, rivals)) and other.name not in reported:
            reported.add(rule.name)
            message = (
                f"{other.name} attaches `{other.credential}` to some of the same requests of {tool.name}"
            )
            yield rule, "credential", f"{message}. Set the two apart by host, method, path or query"


def _rival(tool: Tool, rule: AllowRule, indexes: list[Index[AllowRule]]) -> AllowRule | None:
    for scope in scopes_of(rule, tool.params):
        for other, host, path in (entry for index in indexes for entry in index.over(scope.host, scope.path)):
            if overlaps(scope, Scope(other, host, path, tool.params)):
                return other
    return None


def _passthrough(policy: Policy, tool: Tool) -> Iterator[_Complaint]:
    if not (relayed := [rule for rule in tool.rules if rule.passthrough]):
        return
    inspecting: list[Rule] = [rule for rule in tool.rules if not rule.passthrough and not rule.anonymous]
    inspecting += [rule for rule in (*policy.denies, *tool.denies) if _inspects_tls(rule)]
    for rule in relayed:
        if other := _on_same_host(rule, inspecting):
            yield (
                rule,
                "passthrough",
                f"{other.name} inspects requests to this host, which passthrough would hide",
            )
        if rule.asks_approval("CONNECT", policy.approval_for):
            action = rule.action or Action.WRITE
            yield (
                rule,
                "passthrough",
                f"`{action}` needs approval, which passthrough cannot wait for. Say `approval: never`",
            )


def _inspects_tls(rule: DenyRule) -> bool:
    return rule.inspects and rule.scheme != "http"


def _on_same_host(rule: Rule, others: list[Rule]) -> Rule | None:
    shared = (other for other in others for a in rule.endpoints for b in other.endpoints if common_host(a, b))
    return next(shared, None)
