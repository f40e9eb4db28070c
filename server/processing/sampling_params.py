"""The sampling parameters of the Python API."""

from typing import Any

from pydantic import ConfigDict, ValidationError
from pydantic_core import PydanticSerializationError, to_json

from server.processing.errors import RequestError, convert_validation_errors
from server.processing.schemas import GenerateRequest, LogprobFields, SamplingFields


class SamplingParams(SamplingFields, LogprobFields):
    """The fields of POST /generate other than its input, `model` and `stream`. An invalid one raises `UserError`.

    A field that is omitted or None takes its value from the checkpoint's generation_config.json, if that has one.
    """

    model_config = ConfigDict(frozen=True)

    add_special_tokens: bool = True

    def __init__(self, **fields: Any) -> None:
        if isinstance(fields.get("logit_bias"), dict):  # its keys are strings, as in JSON
            fields["logit_bias"] = {str(token_id): bias for token_id, bias in fields["logit_bias"].items()}
        for name in ("stop", "stop_token_ids"):
            if isinstance(fields.get(name), tuple | set | frozenset):
                fields[name] = list(fields[name])
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise convert_validation_errors(error.errors(), fields) from None

    def build_request(self, input_fields: dict[str, Any]) -> GenerateRequest:
        """Return the validated body of POST /generate with these parameters and the prompt or chat `input_fields`."""
        fields = {name: getattr(self, name) for name in self.model_fields_set} | input_fields
        for name, value in fields.items():
            try:
                to_json(value)  # rejects unpaired surrogates, as the JSON parser of the HTTP API does
            except PydanticSerializationError as error:
                raise RequestError(f"{name} is not valid as JSON: {error}", param=name) from None
        try:
            return GenerateRequest.model_validate(fields)
        except ValidationError as error:
            raise convert_validation_errors(error.errors(), fields) from None
