"""Error responses: in Anthropic's format on its routes, and in OpenAI's on all others."""

from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from server.processing.errors import MAX_MESSAGE_CHARACTERS, RequestError, convert_validation_errors

MESSAGES_PATH = "/v1/messages"
RESPONSES_PATH = "/v1/responses"
CLIENT_CLOSED_STATUS = 499  # as in nginx; it reaches only the log and the metrics

_OPENAI_TYPES_BY_STATUS = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
_ANTHROPIC_TYPES_BY_STATUS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "api_error",
}
_HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def is_anthropic_path(path: str) -> bool:
    return path.startswith(MESSAGES_PATH)


class APIError(HTTPException):
    """An error response. FastAPI passes on only an `HTTPException` that is raised while it reads the body."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(status, message[:MAX_MESSAGE_CHARACTERS], _HEADERS_BY_STATUS.get(status))
        self.code = code
        self.type = _OPENAI_TYPES_BY_STATUS.get(status, "invalid_request_error")
        self.body = {"error": {"message": self.detail, "type": self.type, "param": param, "code": code}}

    def build_anthropic_body(self) -> dict[str, Any]:
        """Return the body of an error response of the Messages API, which is also its stream's `error` event."""
        message = self.detail
        if self.code == "context_length_exceeded":
            message = f"prompt is too long: {message}"  # this API has no error codes, so its clients match the text
        error_type = _ANTHROPIC_TYPES_BY_STATUS.get(self.status_code, "invalid_request_error")
        return {"type": "error", "error": {"type": error_type, "message": message}}

    def build_responses_event(self, sequence_number: int) -> dict[str, Any]:
        """Return the `error` event of the Responses API. OpenAI's clients raise only if it has an `error` object."""
        return self.body["error"] | {"type": "error", "sequence_number": sequence_number} | self.body

    def render(self, path: str) -> JSONResponse:
        """Return the response to a request for `path`."""
        body = self.build_anthropic_body() if is_anthropic_path(path) else self.body
        return JSONResponse(body, self.status_code, self.headers)

    def to_response(self) -> Response:
        return _ErrorResponse(self)


class _ErrorResponse(Response):
    """Renders an error once the request's path is known, and records it for the request log."""

    def __init__(self, error: APIError) -> None:
        self.background = None
        self._error = error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope.setdefault("error", self._error)
        await self._error.render(scope["path"])(scope, receive, send)


async def handle_error(request: Request, error: Exception) -> Response:
    """Return the response to a `UserError`, an `HTTPException` or a `RequestValidationError`."""
    if isinstance(error, RequestValidationError):
        # FastAPI prefixes each location with its source. A request has either a body or query parameters.
        errors = [each | {"loc": each["loc"][1:]} for each in error.errors()]
        is_query = error.errors()[0]["loc"][0] == "query"
        error = convert_validation_errors(errors, dict(request.query_params) if is_query else error.body)
    match error:
        case APIError():
            api_error = error
        case HTTPException():
            api_error = APIError(error.status_code, f"{error.detail}: {request.method} {request.scope['path']}")
            api_error.headers = error.headers
        case RequestError():
            api_error = APIError(error.status, str(error), param=error.param, code=error.code)
        case _:
            api_error = APIError(400, str(error))
    return api_error.to_response()


async def handle_uncaught_error(request: Request, error: Exception) -> Response:
    """Return the response to any other exception. uvicorn logs its traceback afterwards."""
    return APIError(500, "an internal error occurred; the server's log has the details").to_response()
