"""Searching the record."""

from typing import Annotated

from fastapi import APIRouter, Request, Response

from keyhatch.broker.access import CurrentBroker
from keyhatch.broker.audit.search import find
from keyhatch.broker.console.render import AUDIT, render
from keyhatch.broker.console.visitor import Visitor, signed_in
from keyhatch.broker.protocol.audit import AuditQuery

router = APIRouter(prefix="/audit")

_FILTERS = ("text", "decision", "task", "tool", "host", "code", "kind", "since", "until")
_REACH = 250_000  # records looked through for one page: a person would rather wait a moment than click again


@router.get("")
def search(
    request: Request, visitor: Annotated[Visitor, signed_in(*AUDIT.roles)], broker: CurrentBroker
) -> Response:
    given = {name: value.strip() for name, value in request.query_params.items() if value.strip()}
    filters = {name: given[name] for name in _FILTERS if name in given}
    times = {
        name: f"{filters[name]}Z" for name in ("since", "until") if name in filters
    }  # the field has no zone
    query = AuditQuery.model_validate(filters | times | {"order": "newest", "after": given.get("after")})
    with broker.database.read() as connection:
        return render(
            request, "audit.html", filters=filters, page=find(connection, visitor.key, query, _REACH)
        )
