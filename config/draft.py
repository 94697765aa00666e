"""Validates a policy piece by piece, so that one bad rule does not hide the errors in the rest."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from keyhatch.config.credential import Credential
from keyhatch.config.files.faults import Fault, Invalid
from keyhatch.config.files.place import Place, validate
from keyhatch.config.files.source import Source
from keyhatch.config.names import HostPattern
from keyhatch.config.overlap import host_covers, narrowest
from keyhatch.config.patterns import Patterns
from keyhatch.config.policy import members_of
from keyhatch.config.presets import Written, builtin_presets, choose_options, expand_rule
from keyhatch.config.rules import AllowRule, DenyRule, Rule
from keyhatch.config.schema import NAME, NAME_ADVICE, Document, Preset, PresetUse, ToolSpec, ToolUse
from keyhatch.config.text import suggestion

_SECTIONS = ("credentials", "presets", "tools")
_LISTS = ("use", "allow", "deny")
_RESERVED = ("builtin", "deny")  # they begin the names of rules that belong to no tool

type _Entry = tuple[Any, Place]


class Draft:
    """What is valid in some files, and the faults of what is not."""

    def __init__(self, sources: list[Source]) -> None:
        self.faults: list[Fault] = [fault for source in sources for fault in source.faults]
        self.rule_places: dict[str, Place] = {}
        self.broken: set[str] = set()  # tools that lack a part, about which no more can be concluded
        self._tops = [Place(source) for source in sources if self._is_mapping(source)]
        if not self._tops:
            raise Invalid(
                self.faults or [Place(sources[0]).fault("the policy is empty. Begin it with `version: 1`")]
            )
        named = {section: self._named((section,)) for section in _SECTIONS}
        self.tool_places = {name: place for name, (_, place) in named["tools"].items()}
        self.credential_places = {name: place for name, (_, place) in named["credentials"].items()}
        self._credentials = self._each(Credential, named["credentials"])
        self._presets = self._each(Preset, named["presets"])
        self._preset_places = {name: place for name, (_, place) in named["presets"].items()}
        self._tools = {name: self._tool(name, *entry) for name, entry in named["tools"].items()}

    def document(self) -> Document:
        denies = [entry for top in self._tops for entry in _listed(top.source.data, top, "deny")]
        return self._header().model_copy(
            update={
                "credentials": self._credentials,
                "tools": {name: self._usable(name) for name in self._tools},
                "deny": tuple(self._rules(DenyRule, denies, "deny", "deny")),
                "patterns": self._patterns(),
            }
        )

    def _is_mapping(self, source: Source) -> bool:
        if source.data is not None and not isinstance(source.data, dict):
            self._fault(Place(source), "a policy is keys and values, beginning with `version: 1`")
        return isinstance(source.data, dict)

    def _header(self) -> Document:
        """The top-level keys that are not merged. One that starts with x- only holds anchors."""
        header, first = Document(version=1), self._tops[0]
        if not any("version" in top.source.data for top in self._tops):
            self._fault(first, "`version` is missing. Begin the policy with `version: 1`")
        for top in self._tops:
            merged = (*_SECTIONS, "deny", "patterns")
            data = {k: v for k, v in top.source.data.items() if k not in merged and not k.startswith("x-")}
            own = self._validate(Document, {"version": 1} | data, top)
            if own and "approval_for" in data:
                if "approval_for" in header.model_fields_set:
                    self._fault(top.at("approval_for"), f"this is also set at {first.at('approval_for')}")
                header, first = own, top
        return header

    def _named(self, steps: tuple[str, ...]) -> dict[str, _Entry]:
        """One section's entries, from all the files."""
        entries: dict[str, _Entry] = {}
        for top in self._tops:
            section = top.source.data.get(steps[0])
            if section is not None and not isinstance(section, dict):
                self._fault(top.at(*steps), "this must be names, each with its definition indented under it")
                continue
            for name, data in (section or {}).items():
                place = top.at(*steps, name)
                if name in entries:
                    self._fault(place, f"`{name}` is also defined at {entries[name][1]}. Keep one")
                elif not re.fullmatch(NAME, name):
                    self._fault(place, NAME_ADVICE)
                entries.setdefault(name, ({} if data is None else data, place))
        return entries

    def _each[M: BaseModel](self, model: type[M], entries: Mapping[str, _Entry]) -> dict[str, M]:
        return {name: valid for name, entry in entries.items() if (valid := self._validate(model, *entry))}

    def _patterns(self) -> Patterns:
        """A file's exceptions may name a pattern that another file adds."""
        places = [top.at("patterns") for top in self._tops if top.source.data.get("patterns") is not None]
        extras = [(place, place.data.get("extra")) for place in places if isinstance(place.data, dict)]
        extra: dict[str, object] = {}
        for place, own in extras:
            for name in own if isinstance(own, dict) else ():
                if name in extra:
                    self._fault(
                        place.at("extra", name), f"`{name}` is also defined in another file. Keep one"
                    )
                extra[name] = place.data["extra"][name]
        parts = [self._validate(Patterns, _with_extra(place.data, extra), place) for place in places]
        if not parts or None in parts:
            return Patterns()
        valid = [part for part in parts if part]
        return Patterns(
            extra=valid[0].extra, exceptions=tuple(each for part in valid for each in part.exceptions)
        )

    def _tool(self, name: str, data: Any, place: Place) -> ToolSpec:
        if name in _RESERVED:
            self._fault(place, f"`{name}` is reserved. Choose another name")
        own = (
            {key: value for key, value in data.items() if key not in _LISTS}
            if isinstance(data, dict)
            else data
        )
        if (spec := self._validate(ToolSpec, own, place)) is None:
            self.broken.add(name)
        uses = _listed(data, place, "use")
        allow = list(self._rules(AllowRule, _listed(data, place, "allow"), name, f"{name}/allow"))
        deny = list(self._rules(DenyRule, _listed(data, place, "deny"), name, f"{name}/deny"))
        for rule in self._preset_rules(name, [entry for entry in uses if not _names_a_tool(entry[0])]):
            (allow if isinstance(rule, AllowRule) else deny).append(rule)  # type: ignore[arg-type]
        tools = (self._tool_use(name, *entry) for entry in uses if _names_a_tool(entry[0]))
        parts = {"use": tuple(filter(None, tools)), "allow": tuple(allow), "deny": tuple(deny)}
        return (spec or ToolSpec()).model_copy(update=parts)

    def _tool_use(self, user: str, data: Any, place: Place) -> ToolUse | None:
        use = self._validate(ToolUse, data, place)
        if use and use.tool in self.tool_places:
            return use
        if use:
            self._fault(
                place.at("tool"), f"there is no tool `{use.tool}`. {suggestion(use.tool, self.tool_places)}"
            )
        self.broken.add(user)
        return None

    def _usable(self, name: str) -> ToolSpec:
        """The tool, without its `use` if that cannot stand."""
        spec, place = self._tools[name], self.tool_places[name].at("use")
        members = [self._tools[member] for member in members_of(name, self._tools)]
        faults = [place.fault(message) for message in _use_faults(name, members)]
        if not faults:
            return spec
        self.faults += faults
        self.broken.add(name)
        return spec.model_copy(update={"use": ()})

    def _rules[R: Rule](self, model: type[R], entries: list[_Entry], owner: str, stem: str) -> Iterator[R]:
        for position, (data, place) in enumerate(entries):
            named = self._named_rule(data, place, owner, f"{stem}[{position}]")
            if rule := self._validate(model, named, place):
                yield rule

    def _named_rule(self, data: Any, place: Place, owner: str, position: str) -> Any:
        if not isinstance(data, dict):
            return data
        name = position
        if "name" in data:
            if isinstance(data["name"], str | int) and re.fullmatch(NAME, str(data["name"])):
                name = f"{owner}/{data['name']}"
            else:
                self._fault(place.at("name"), NAME_ADVICE)
        if name in self.rule_places:
            self._fault(place.at("name"), f"a rule at {self.rule_places[name]} has this name too")
            name = position
        self.rule_places[name] = place
        return data | {"name": name}

    def _preset_rules(self, tool: str, entries: list[_Entry]) -> Iterator[AllowRule | DenyRule]:
        stems: list[str] = []
        for data, place in entries:
            if isinstance(data, str):
                self._fault(place, "write {preset: NAME} or {tool: NAME}")
            elif (use := self._validate(PresetUse, data, place)) and (preset := self._preset(use, place)):
                stem = f"{tool}/{use.name or use.preset}"
                stems.append(stem)
                stem += f"[{stems.count(stem) - 1}]" if stems.count(stem) > 1 else ""
                try:
                    yield from self._expand(preset, use, stem, place)
                except ValueError as error:
                    self._fault(place, str(error))

    def _preset(self, use: PresetUse, place: Place) -> Preset | None:
        if use.preset in self._preset_places:  # so that a new built-in never changes what a policy means
            return self._presets.get(use.preset)
        if use.preset not in (builtin := builtin_presets()):
            advice = suggestion(use.preset, [*builtin, *self._preset_places])
            self._fault(place.at("preset"), f"there is no preset `{use.preset}`. {advice}")
        return builtin.get(use.preset)

    def _expand(
        self, preset: Preset, use: PresetUse, stem: str, place: Place
    ) -> Iterator[AllowRule | DenyRule]:
        options = choose_options(preset, use.options)
        hosts = preset.hosts if use.hosts is None else use.hosts
        if hosts is None:
            raise ValueError(
                f"the preset {use.preset} names no host. Add `hosts: [...]` with those that you use"
            )
        groups = self._by_credential(hosts, use)
        for position, written in enumerate(preset.allow):
            if rule := expand_rule(written, options):
                for suffix, shared in groups.items() if "host" not in rule else [("", {})]:
                    name = f"{stem}/{rule.get('name', f'allow[{position}]')}{suffix}"
                    yield from self._preset_rule(AllowRule, shared | rule | {"name": name}, place)
        for position, written in enumerate(preset.deny):
            if rule := expand_rule(written, options):
                name = f"{stem}/{rule.get('name', f'deny[{position}]')}"
                yield from self._preset_rule(DenyRule, {"host": hosts} | rule | {"name": name}, place)

    def _by_credential(self, hosts: tuple[HostPattern, ...], use: PresetUse) -> dict[str, dict[str, Any]]:
        """Keys for the rules on the credential's hosts, and on others such as a registry's file store."""
        shared = use.model_dump(include={"scheme", "networks"}, exclude_defaults=True)
        if use.credential is None:
            return {"": shared | {"host": hosts}}
        credential = self._credentials.get(use.credential)
        own = tuple(host for host in hosts if credential and goes_to(credential, host)) or hosts
        others = tuple(host for host in hosts if host not in own)
        groups = {"": shared | {"host": own, "credential": use.credential}}
        return groups | ({"+public": shared | {"host": others}} if others else {})

    def _preset_rule[R: Rule](
        self, model: type[R], data: Written | dict[str, Any], place: Place
    ) -> Iterator[R]:
        name, faults = str(data["name"]), list[Fault]()
        if name in self.rule_places:
            raise ValueError(f"two rules of this preset are named {name}")
        self.rule_places[name] = place
        if rule := validate(model, data, Place(Source("", data, {id(data): dict.fromkeys(data, 1)})), faults):
            yield rule
        for fault in faults:
            self._fault(place, f"{' in '.join(filter(None, (fault.key, name)))}: {fault.message}")

    def _validate[M: BaseModel](self, model: type[M], data: object, place: Place) -> M | None:
        return validate(model, data, place, self.faults)

    def _fault(self, place: Place, message: str) -> None:
        self.faults.append(place.fault(message))


def goes_to(credential: Credential, host: HostPattern) -> bool:
    return any(host_covers(own.on("https"), host.on("https")) for own in credential.hosts)


def _listed(data: Any, place: Place, key: str) -> list[_Entry]:
    value = data.get(key) if isinstance(data, dict) else None
    if isinstance(value, list):
        return [(item, place.at(key, position)) for position, item in enumerate(value)]
    return [] if value is None else [(value, place.at(key))]


def _names_a_tool(use: object) -> bool:
    return isinstance(use, dict) and "tool" in use


def _with_extra(data: Any, extra: dict[str, object]) -> Any:
    return (
        data | {"extra": extra}
        if isinstance(data, dict) and isinstance(data.get("extra", {}), dict)
        else data
    )


def _use_faults(name: str, members: list[ToolSpec]) -> Iterator[str]:
    if any(ToolUse(tool=name) in member.use for member in members):
        yield f"`{name}` uses itself, directly or by way of another tool"
    for param in dict.fromkeys(param for member in members for param in member.params):
        try:
            narrowest([member.params[param] for member in members if param in member.params])
        except ValueError:
            yield f"the tools that it uses disagree on `{param}`. Give it a narrower pattern here"
