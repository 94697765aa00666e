"""What becomes of a secret once it is found: it is let through, masked, or the reason for a refusal."""

from keyhatch.addons.redaction.terms import Terms
from keyhatch.addons.scanner.decoders import Undecodable
from keyhatch.addons.scanner.spans import Span
from keyhatch.broker.protocol.audit import Finding
from keyhatch.config.patterns import Place
from keyhatch.config.refusal import Code, Refused, builtin

_WHERE = {
    Place.HOST: "host name",
    Place.HEADER: "headers",
    Place.TRAILER: "trailers",
    Place.MESSAGE: "message",
}


class Judge:
    def __init__(self, terms: Terms) -> None:
        self._terms = terms
        self.findings: list[Finding] = []
        self._seen: set[tuple[str, str]] = set()

    def outbound(
        self, place: Place, span: Span, *, maskable: bool = True, expected: tuple[str, ...] = ()
    ) -> bool:
        """`expected` are the kinds that belong in this very place."""
        request = self._terms.request
        if not span.known and (
            span.kind in expected
            or self._terms.patterns.excepts(request.host, request.port, span.kind, place)
        ):
            return False
        self._note(span.kind, place.value)
        if maskable and not self._terms.blocks:
            return True
        why = "this tool may not send one" if self._terms.blocks else "it cannot be masked there"
        raise builtin(
            Code.SECRET_DETECTED,
            "secrets",
            f"A secret ({span.kind}) was found in the request's {_WHERE.get(place, place)}, and {why}. "
            "Take it out. If it is no secret, ask the operator for an exception.",
        )

    def inbound(self, place: Place, span: Span, *, maskable: bool = True) -> bool:
        self._note(span.kind, f"response-{place}")
        if maskable:
            return True
        message = (
            "The response holds a credential where it cannot be masked. Do not retry; tell the operator."
        )
        raise builtin(Code.SECRET_DETECTED, "secrets", message)

    def _note(self, kind: str, place: str) -> None:
        """Once for each kind and place, which bounds the list."""
        if (kind, place) not in self._seen:
            self._seen.add((kind, place))
            self.findings.append(Finding(kind=kind, place=place))


def unscannable(side: str, cause: Undecodable) -> Refused:
    return builtin(
        Code.UNSCANNABLE,
        "unscannable",
        f"The {side}'s body cannot be scanned for secrets, because {cause}. "
        "Use no compression, or ask the operator to let this rule pass what cannot be scanned.",
    )
