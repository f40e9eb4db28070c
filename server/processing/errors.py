"""The errors of invalid requests."""

from collections.abc import Mapping, Sequence
from typing import Any

from cache.common.errors import UserError

MAX_MESSAGE_CHARACTERS = 1000


class RequestError(UserError):
    """A `UserError` with the details of an HTTP error response: its `status`, and OpenAI's `param` and `code`."""

    def __init__(self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message[:MAX_MESSAGE_CHARACTERS])
        self.status = status
        self.param = param
        self.code = code


def make_context_length_error(message: str) -> RequestError:
    return RequestError(message, code="context_length_exceeded")


def convert_validation_errors(errors: Sequence[Mapping[str, Any]], fields: Any) -> RequestError:
    """Return one error for pydantic's `errors` about the input `fields`.

    A union reports an error for each of its members. The one with the longest path is the one that the client meant.
    """
    candidates = [(_get_field_path(error, fields), error) for error in errors]
    path, error = max(candidates, key=lambda each: (not each[1]["type"].endswith("_type"), len(each[0])))
    param = ".".join(path)[:MAX_MESSAGE_CHARACTERS] or None
    if error["type"] == "extra_forbidden":
        return RequestError(f"{param} is not a supported field", param=param, code="unknown_parameter")
    if param is None and error["type"] != "value_error":
        return RequestError("the body must be a JSON object")
    message = error["msg"].removeprefix("Value error, ")
    return RequestError(f"{param}: {message}" if param else message, param=param)


def _get_field_path(error: Mapping[str, Any], value: Any) -> list[str]:
    """Return the location of `error` within `value`, without the names that pydantic gives to members of unions."""
    location = error["loc"]
    path = []
    for depth, key in enumerate(location, 1):
        if (isinstance(value, dict) and key in value) or (isinstance(value, list) and isinstance(key, int)):
            value = value[key]
            path.append(str(key))
        elif error["type"] == "missing" and depth == len(location):
            path.append(key)
    return path
