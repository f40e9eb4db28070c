"""The request body of OpenAI's Responses API."""

from typing import Annotated, Any, Literal, NoReturn, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from server.api.agents.conversion import BY_TYPE, LIMIT_ELEMENTS, AgentRequest, make_schema_format
from server.processing.schemas import FAIL_FAST, LenientModel, NonNegativeInt64, StrictModel, TextFormat
from server.processing.text.reasoning import ReasoningEffort


class ItemText(LenientModel):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class ItemMedia(LenientModel):
    type: Literal["input_image", "input_file"]


ItemTexts = Annotated[list[Annotated[ItemText, BY_TYPE]], FAIL_FAST]


class MessageItem(LenientModel):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | ItemTexts


class ReasoningItem(LenientModel):
    type: Literal["reasoning"]
    content: ItemTexts = Field([])
    summary: ItemTexts = Field([])


class FunctionCallItem(LenientModel):
    type: Literal["function_call"]
    call_id: str
    namespace: str | None = None
    name: str
    arguments: str = Field(description="JSON.")


class FunctionOutputItem(LenientModel):
    type: Literal["function_call_output"]
    call_id: str
    output: str | Annotated[list[Annotated[ItemText | ItemMedia, BY_TYPE]], FAIL_FAST]


def _add_default_type(item: Any) -> Any:
    return item | {"type": "message"} if isinstance(item, dict) and item.get("type") is None else item


InputItem = Annotated[
    MessageItem | ReasoningItem | FunctionCallItem | FunctionOutputItem, BY_TYPE, BeforeValidator(_add_default_type)
]


class FunctionTool(LenientModel):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class NamespaceTool(LenientModel):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: Annotated[list[FunctionTool], FAIL_FAST]


class WebSearchTool(LenientModel):
    """Codex offers this hosted tool by default, without web access. It is left out of the prompt."""

    type: Literal["web_search"]
    external_web_access: bool = Field(True, validate_default=True)

    @field_validator("external_web_access")
    @classmethod
    def _reject_web_access(cls, has_access: bool) -> bool:
        if has_access:
            raise ValueError("this server runs no hosted tools; remove web_search from tools")
        return has_access


class FunctionChoice(StrictModel):
    type: Literal["function"]
    name: str


class AllowedToolsChoice(StrictModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[FunctionTool], FAIL_FAST, LIMIT_ELEMENTS]


class JsonSchemaFormat(LenientModel):
    type: Literal["json_schema"]
    name: str = ""
    schema_: dict[str, Any] = Field(alias="schema")


class TextConfig(LenientModel):
    format: Annotated[TextFormat | JsonSchemaFormat, BY_TYPE] = TextFormat(type="text")


class ReasoningConfig(LenientModel):
    effort: ReasoningEffort | None = None


class ResponsesRequest(AgentRequest):
    input: str | Annotated[list[InputItem], Field(min_length=1), FAIL_FAST, LIMIT_ELEMENTS]
    instructions: str | None = None
    max_output_tokens: NonNegativeInt64 | None = None
    tools: Annotated[
        list[Annotated[FunctionTool | NamespaceTool | WebSearchTool, BY_TYPE]], FAIL_FAST, LIMIT_ELEMENTS
    ] = Field([])
    tool_choice: Literal["auto", "none", "required"] | Annotated[FunctionChoice | AllowedToolsChoice, BY_TYPE] = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningConfig = ReasoningConfig()
    text: TextConfig = TextConfig()
    include: Annotated[list[str], FAIL_FAST] = Field([])
    background: Literal[False] = False
    top_logprobs: Literal[0] = 0
    # These need stored state, and are rejected.
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    # These have no effect.
    metadata: Any = None
    client_metadata: Any = None
    user: Any = None
    store: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    prompt_cache_options: Any = None
    stream_options: Any = None
    truncation: Any = None
    max_tool_calls: Any = None  # of hosted tools

    @field_validator("previous_response_id", "conversation", "prompt")
    @classmethod
    def _reject_stored_state(cls, value: Any) -> NoReturn:
        raise ValueError("this server stores no responses; send the whole conversation in input, with earlier outputs")

    @field_validator("include")
    @classmethod
    def _reject_logprobs(cls, names: list[str]) -> list[str]:
        if "message.output_text.logprobs" in names:
            raise ValueError("this route returns no logprobs; /v1/chat/completions does")
        return names

    @model_validator(mode="after")
    def _set_response_format(self) -> Self:
        text_format = self.text.format
        if isinstance(text_format, JsonSchemaFormat):
            self.response_format = make_schema_format(text_format.schema_)
        elif text_format.type != "text":
            self.response_format = text_format
        return self
