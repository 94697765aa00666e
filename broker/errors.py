"""The one place where failures become HTTP answers."""

import logging
from http import HTTPStatus

import sqlalchemy as sa
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from keyhatch.broker.protocol.base import ErrorAnswer, ErrorDetail
from keyhatch.config.refusal import Refusal, Refused

log = logging.getLogger(__name__)

_MOST_COMPLAINTS = 10


class ApiError(Exception):
    """The API's no. The message names the cause and the fix."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code, self.message = status, code, message


def not_found(what: str) -> ApiError:
    """Also for what is another team's, so that a key cannot learn what exists outside its scope."""
    return ApiError(404, "not_found", f"there is no such {what}")


def invalid(message: str) -> ApiError:
    return ApiError(422, "invalid", message)


def error_response(error: ApiError, refusal: Refusal | None = None) -> JSONResponse:
    answer = ErrorAnswer(error=ErrorDetail(code=error.code, message=error.message), refusal=refusal)
    headers = {"WWW-Authenticate": "Bearer"} if error.status == 401 else None
    return JSONResponse(answer.model_dump(mode="json", exclude_none=True), error.status, headers)


def install(app: FastAPI) -> None:
    for kind in (ApiError, Refused, RequestValidationError, HTTPException, sa.exc.SQLAlchemyError, Exception):
        app.add_exception_handler(kind, _answer)


async def _answer(request: Request, error: Exception) -> JSONResponse:
    response = error_response(_translate(error), error.refusal if isinstance(error, Refused) else None)
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    return response


def _translate(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case Refused(refusal=refusal):
            return ApiError(409, refusal.code, refusal.message)
        case RequestValidationError():
            return invalid(_complaints(error))
        case HTTPException():
            return ApiError(error.status_code, HTTPStatus(error.status_code).name.lower(), error.detail)
        case sa.exc.DataError():
            return invalid("a value holds a NUL character or is too large to store")
        case (
            sa.exc.OperationalError() | sa.exc.TimeoutError() | sa.exc.DBAPIError(connection_invalidated=True)
        ):
            log.error("the database is unavailable: %s", error)
            return ApiError(503, "unavailable", "the broker cannot use its database; try again")
    log.error("a call failed", exc_info=error)
    return ApiError(500, "internal_error", "the broker failed; its log has the cause")


def _complaints(error: RequestValidationError) -> str:
    """Pydantic's words without the input, which may be a secret."""
    lines = []
    for item in error.errors()[:_MOST_COMPLAINTS]:
        place = ".".join(str(part)[:64] for part in item["loc"][1:]) or item["loc"][0]
        if item["type"] == "json_invalid":
            lines.append(f"the body is not JSON: {item['ctx']['error']} at character {place}")
        elif isinstance(item.get("input"), bytes):
            lines.append("send the body with Content-Type: application/json")
        else:
            lines.append(f"{place}: {item['msg'].removeprefix('Value error, ')}")
    return "; ".join(lines).encode(errors="backslashreplace").decode()
