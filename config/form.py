"""Names and values, as a query string or a form body holds them."""

from dataclasses import dataclass
from urllib.parse import unquote_plus

from keyhatch.config.paths import fold

type Pairs = tuple[tuple[str, str], ...]


@dataclass(frozen=True, slots=True)
class Form:
    pairs: Pairs
    at_semicolons: Pairs  # as read by a server that also splits there

    @classmethod
    def parse(cls, text: str) -> "Form":
        return cls(_pairs(text), _pairs(text.replace(";", "&")) if ";" in text else ())

    def has(self, name: str) -> bool:
        return any(key == name for key, _ in self.pairs)

    def values(self, name: str) -> list[str]:
        """Whatever a server might take for this field, also under a name such as `Name` or `name[]`."""
        wanted = _lax(name)
        return [
            value
            for key, value in self.pairs + self.at_semicolons
            if (lax := _lax(key)) == wanted or lax.startswith(wanted + "[")
        ]


def _pairs(text: str) -> Pairs:
    fields = (field.partition("=") for field in text.split("&") if field)
    return tuple((unquote_plus(name), unquote_plus(value)) for name, _, value in fields)


def _lax(name: str) -> str:
    """PHP reads dots and spaces in a name as underscores, and older Rack drops brackets round it."""
    return fold(name).partition("\0")[0].strip(" []").replace(".", "_").replace(" ", "_")
