"""The request body of Anthropic's Messages API."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from server.api.agents.conversion import BY_TYPE, LIMIT_ELEMENTS, AgentRequest, make_schema_format
from server.processing.schemas import FAIL_FAST, MAX_STOP_STRINGS, LenientModel, StopString, StrictModel
from server.processing.text.reasoning import ReasoningEffort


class CacheControl(LenientModel):
    type: Literal["ephemeral"]
    ttl: Literal["5m", "1h"] = "5m"


class Cacheable(LenientModel):
    cache_control: CacheControl | None = None


class TextBlock(Cacheable):
    type: Literal["text"]
    text: str


class ThinkingBlock(Cacheable):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Cacheable):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolReferenceBlock(Cacheable):
    type: Literal["tool_reference"]
    tool_name: str


class MediaBlock(Cacheable):
    type: Literal["image", "document"]


class ToolResultBlock(Cacheable):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Annotated[list[Annotated[TextBlock | ToolReferenceBlock | MediaBlock, BY_TYPE]], FAIL_FAST] = ""
    is_error: bool = False


class ClientTool(Cacheable):
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool | None = None


class ToolByName(LenientModel):
    type: Literal["tool_reference"]
    name: str


class ToolByDefinition(LenientModel):
    type: Literal["tool_definition"]
    definition: ClientTool


class ToolChangeBlock(Cacheable):
    type: Literal["tool_addition", "tool_removal"]
    tool: Annotated[ToolByName | ToolByDefinition, BY_TYPE]


class UserMessage(StrictModel):
    role: Literal["user"]
    content: str | Annotated[list[Annotated[TextBlock | ToolResultBlock, BY_TYPE]], FAIL_FAST]


class AssistantMessage(StrictModel):
    role: Literal["assistant"]
    content: str | Annotated[list[Annotated[TextBlock | ThinkingBlock | ToolUseBlock, BY_TYPE]], FAIL_FAST]


class SystemMessage(LenientModel):
    role: Literal["system"]
    content: str | Annotated[list[Annotated[TextBlock | ToolChangeBlock, BY_TYPE]], FAIL_FAST] = Field([])


class AnthropicToolChoice(StrictModel):
    type: Literal["auto", "any", "none", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingConfig(LenientModel):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class OutputFormat(StrictModel):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(LenientModel):
    effort: ReasoningEffort | None = None
    format: OutputFormat | None = None


InputMessage = Annotated[UserMessage | AssistantMessage | SystemMessage, Field(discriminator="role")]


class MessagesRequest(AgentRequest):
    messages: Annotated[list[InputMessage], Field(min_length=1), FAIL_FAST, LIMIT_ELEMENTS]
    system: str | Annotated[list[TextBlock], FAIL_FAST, LIMIT_ELEMENTS] = Field([])
    stop_sequences: list[StopString] | None = Field(None, max_length=MAX_STOP_STRINGS)
    tools: Annotated[list[ClientTool], FAIL_FAST, LIMIT_ELEMENTS] = Field([])
    tool_choice: AnthropicToolChoice = AnthropicToolChoice()
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    cache_control: CacheControl | None = None
    # These have no effect.
    metadata: Any = None
    service_tier: Any = None
    speed: Any = None
    inference_geo: Any = None
    diagnostics: Any = None
    context_management: Any = None

    @model_validator(mode="after")
    def _set_response_format(self) -> Self:
        if self.output_config.format:
            self.response_format = make_schema_format(self.output_config.format.schema_)
        return self
