"""`body:` tests the fields of a JSON or form body."""

import re
from collections.abc import Iterator
from decimal import Decimal
from enum import Enum
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    RootModel,
    StrictBool,
    model_validator,
)

from keyhatch.config.conditions.body import FORM, Body, Json, Unreadable, read_form, read_json
from keyhatch.config.form import Form
from keyhatch.config.globs import Glob, Params, fill
from keyhatch.config.model import OneOrMore
from keyhatch.config.paths import fold
from keyhatch.config.text import Explicit

_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,30})(?:\.[0-9]{1,30})?")


class Absent(Enum):
    MISSING = "missing"


class Untyped(str):
    """A value in a form, which may stand for a number or a truth value as well as for text."""


type Value = Json | Absent
type Scalar = bool | int | float | str | None


def _scalar(value: object) -> object:
    if isinstance(value, list | dict):
        raise ValueError("compare with text, a number, true, false or null")
    return value


class FieldTest(Explicit):
    one_of: OneOrMore[Annotated[Scalar, BeforeValidator(_scalar)]] | None = None
    max: Decimal | None = None
    min: Decimal | None = None
    like: OneOrMore[Glob] | None = None
    """Text that fits one of these patterns."""
    unlike: OneOrMore[Glob] | None = None
    """Text that fits none of these patterns."""
    present: StrictBool = True
    """False for a field that must be missing."""

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if not self.present and len(self.model_fields_set) > 1:
            raise ValueError("`present: false` goes with no other test")
        return self

    def passes(self, value: Value, params: Params) -> bool:
        """A missing or mistyped value does not."""
        if value is Absent.MISSING or not self.present:
            return value is Absent.MISSING and not self.present
        text = value if isinstance(value, str) else None
        return (
            (self.one_of is None or any(_equal(value, each, params) for each in self.one_of))
            and self._in_range(_number(value), if_unknown=False)
            and (self.like is None or (text is not None and _like(self.like, text, params)))
            and (self.unlike is None or (text is not None and not _like(self.unlike, text, params)))
        )

    def might_pass(self, value: Value, params: Params) -> bool:
        """As a server that converts types and ignores case would have it."""
        if value is Absent.MISSING or value is None or not self.present:
            return self.passes(value, params)
        if isinstance(value, list) and any(self.might_pass(item, params) for item in value):
            return True
        text = Untyped("" if isinstance(value, list | dict) else as_text(value))
        return (
            (self.one_of is None or any(_alike(text, each, params) for each in self.one_of))
            and self._in_range(_number(text), if_unknown=True)
            and (self.like is None or any(glob.resembles(text, params) for glob in self.like))
            and (self.unlike is None or not _like(self.unlike, text, params))
        )

    def _in_range(self, number: Decimal | None, *, if_unknown: bool) -> bool:
        if number is None:
            return if_unknown or (self.min is None and self.max is None)
        return (self.min is None or number >= self.min) and (self.max is None or number <= self.max)

    def __str__(self) -> str:
        words = {"": self.one_of, "like ": self.like, "unlike ": self.unlike}
        parts = [
            word + (" or ".join(map(as_text, items)) or "nothing")
            for word, items in words.items()
            if items is not None
        ]
        bounds = {"at least": self.min, "at most": self.max}
        parts += [f"{word} {bound}" for word, bound in bounds.items() if bound is not None]
        return " and ".join(parts) or ("present" if self.present else "absent")


def as_text(value: object) -> str:
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _number(value: object) -> Decimal | None:
    if isinstance(value, Untyped):
        return Decimal(value) if _NUMBER.fullmatch(value) else None
    return Decimal(str(value)) if type(value) in (int, float, Decimal) else None


def _equal(value: Json, expected: Scalar, params: Params) -> bool:
    if isinstance(expected, str):
        return value == fill(expected, params)
    if expected is None or isinstance(expected, bool):
        return value is expected or (isinstance(value, Untyped) and value == as_text(expected))
    return _number(value) == _number(expected)


def _alike(text: Untyped, expected: Scalar, params: Params) -> bool:
    word = fold(text).strip()
    if isinstance(expected, bool):
        return (word in ("false", "0", "no", "off", "")) != expected
    if isinstance(expected, int | float):
        return _number(text) in (None, _number(expected))
    return word == fold(fill(as_text(expected), params)).strip()


def _like(globs: tuple[Glob, ...], text: str, params: Params) -> bool:
    return any(glob.matches(text, params) for glob in globs)


def _shorthand(value: object) -> object:
    """`usd` and `[usd, eur]` are short for `one_of`."""
    if isinstance(value, dict | FieldTest):
        return value
    return {"one_of": value if isinstance(value, list) else [value]}


def _field_name(name: str) -> str:
    steps = name.split(".")
    if steps.count("**") > 1 or any(not step or ("*" in step and step not in ("*", "**")) for step in steps):
        raise ValueError(
            "name a field with dots between its levels, as in items.*.price; use ** at most once"
        )
    return name


type _Tests = dict[
    Annotated[str, AfterValidator(_field_name)],
    Annotated[
        FieldTest, BeforeValidator(_shorthand, json_schema_input_type=FieldTest | OneOrMore[Scalar] | Scalar)
    ],
]


class Fields(RootModel[Annotated[_Tests, Field(min_length=1)]]):
    """Each field's name, and what its value must be."""

    model_config = ConfigDict(frozen=True)

    def objection(self, body: Body, params: Params) -> str | None:
        for name, test in self.root.items():
            if not all(test.passes(value, params) for value in _values(body, name)):
                return f"`{name}` must be {fill(str(test), params)}"
        return None

    def touches(self, body: Body, params: Params) -> bool:
        return all(
            any(test.might_pass(value, params) for value in _values(body, name))
            for name, test in self.root.items()
        )

    def operation(self, body: Body) -> list[str]:
        return []

    def __str__(self) -> str:
        return ", ".join(f"{name} is {test}" for name, test in self.root.items())


def _values(body: Body, name: str) -> list[Value]:
    """Frameworks merge the query into the body's fields, so a value there has to pass as well."""
    if not body.data:
        found: list[Value] = [Absent.MISSING]
    elif body.media_type == FORM:
        found = _in_form(body.read(read_form), name)
    else:
        found = values_at(body.read(read_json), name)
    return [*found, *map(Untyped, body.request.parameters.values(_form_name(name)))]


def _form_name(name: str) -> str:
    first, *rest = name.split(".")
    return first + "".join(f"[{step}]" for step in rest)


def _in_form(form: Form, name: str) -> list[Value]:
    if "*" in name:
        raise Unreadable("the rule reads nested fields, so it must be JSON")
    missing: list[Value] = [] if form.has(_form_name(name)) else [Absent.MISSING]
    return [*missing, *map(Untyped, form.values(_form_name(name)))]


def values_at(document: Json, name: str) -> list[Value]:
    """All that a field's name leads to, with MISSING for each place where it leads nowhere."""
    level: list[Any] = [document]
    searching = False  # under `**`, most places are expected to lack the field
    for step in name.split("."):
        searching = searching or step == "**"
        level = [child for parent in level for child in _step(parent, step)]
        if searching:
            level = [value for value in level if value is not Absent.MISSING]
    return level or [Absent.MISSING]


def _step(parent: Value, step: str) -> Iterator[Value]:
    if step == "**":
        yield from _all_within(parent)
    elif step == "*":
        yield from _children(parent) or (Absent.MISSING,)
    elif isinstance(parent, dict):
        if step not in parent:
            yield Absent.MISSING
        wanted = fold(step)  # Go's decoder ignores case, and keeps the last such key
        yield from (value for key, value in parent.items() if fold(key) == wanted)
    else:
        yield Absent.MISSING


def _children(parent: Value) -> list[Json]:
    return list(parent.values()) if isinstance(parent, dict) else parent if isinstance(parent, list) else []


def _all_within(top: Value) -> Iterator[Value]:
    pending = [top]
    while pending:
        yield (value := pending.pop())
        pending += _children(value)
