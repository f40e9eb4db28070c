"""The request bodies. The routes share their sampling fields, and none ignores a field that it doesn't know."""

from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, field_validator, model_validator
from pydantic_core import from_json

from llama.backends.batch import MAX_TOP_LOGPROBS
from server.processing.retention import parse_retention_seconds
from server.processing.text.reasoning import ReasoningEffort

MAX_SAMPLES = 128
MAX_PROMPTS = 1024
MAX_STOP_STRINGS = 32
MAX_STOP_CHARACTERS = 256
MAX_STOP_TOKENS = 1024
MAX_BIASES = 4096
MAX_MESSAGES = 16_384  # with their parts and tool calls
MAX_TOOLS = 1024
MAX_FIELDS = 128

TEXT_ONLY_MESSAGE = "only the text model is served, so a message can't have an image, audio, video or file part"
_MEDIA_WORDS = ("image", "audio", "video", "file", "document")

FAIL_FAST = Field(fail_fast=True)  # otherwise a million invalid elements would each be reported
TokenIds = Annotated[list[int], FAIL_FAST]
NonNegativeInt64 = Annotated[int, Field(ge=0, lt=2**63)]
NumTopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TokenIdKey = Annotated[str, Field(pattern=r"^-?[0-9]{1,30}$")]


class StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_null_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        if len(fields) > MAX_FIELDS:
            raise ValueError(f"an object has more than {MAX_FIELDS} fields")
        return {name: value for name, value in fields.items() if value is not None}


class LenientModel(StrictModel):
    """Ignores unknown fields, for objects that clients copy from responses or annotate."""

    model_config = ConfigDict(extra="ignore")


class TextFormat(StrictModel):
    type: Literal["text", "json_object"]


class NamedSchema(LenientModel):
    schema_: dict[str, Any] = Field({}, alias="schema")


class SchemaFormat(StrictModel):
    type: Literal["json_schema"]
    json_schema: NamedSchema


class RegexFormat(StrictModel):
    type: Literal["regex"]
    regex: str


class StructuredOutputs(StrictModel):
    """vLLM's alternative to `response_format`. It has exactly one constraint."""

    json_: dict[str, Any] | None = Field(None, alias="json", description="A schema, as an object or as JSON text.")
    regex: str | None = None
    choice: Annotated[list[str], Field(min_length=1), FAIL_FAST] | None = None
    grammar: str | None = Field(None, description="GBNF or Lark.")
    json_object: bool = False
    disable_any_whitespace: bool = Field(True, description="JSON is always written on one line.")
    disable_additional_properties: Literal[False] = False

    @field_validator("json_", mode="before")
    @classmethod
    def _parse_schema(cls, schema: Any) -> Any:
        return from_json(schema) if isinstance(schema, str) else schema

    @model_validator(mode="after")
    def _check_one_constraint(self) -> Self:
        constraints = (self.json_, self.regex, self.choice, self.grammar, self.json_object or None)
        if sum(constraint is not None for constraint in constraints) != 1:
            raise ValueError("give exactly one of json, regex, choice, grammar and json_object")
        return self


class TextPart(LenientModel):
    type: Literal["text"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _convert_refusal(cls, fields: Any) -> Any:
        match fields:
            case {"type": "refusal", "refusal": text}:
                return {"type": "text", "text": text}
        return fields

    @field_validator("type", mode="before")
    @classmethod
    def _reject_media(cls, part_type: Any) -> Any:
        if isinstance(part_type, str) and any(word in part_type for word in _MEDIA_WORDS):
            raise ValueError(TEXT_ONLY_MESSAGE)
        return part_type


class CalledFunction(LenientModel):
    name: str
    arguments: str = Field(description="JSON.")


class ToolCall(LenientModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(LenientModel):
    """Clients send a response's whole message back, with fields of their own."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[TextPart], FAIL_FAST] = ""
    name: str | None = None
    tool_calls: Annotated[list[ToolCall], FAIL_FAST] = []
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = Field(None, description="Another name for reasoning_content.")
    refusal: Any = None
    annotations: Any = None
    parsed: Any = None

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)

    @model_validator(mode="before")
    @classmethod
    def _check_unknown_fields(cls, fields: Any) -> Any:
        """Reject the fields whose omission from the prompt would change the output."""
        if not isinstance(fields, dict):
            return fields
        if fields.get("audio") or fields.get("images"):
            raise ValueError(TEXT_ONLY_MESSAGE)
        if fields.get("function_call"):
            raise ValueError("function_call is not supported; use tool_calls")
        unknown_names = fields.keys() - cls.model_fields.keys()
        if unknown_names and fields.get("role") != "assistant" and "content" not in fields:
            raise ValueError(f"there is no content, and {min(unknown_names, key=str)} is not a supported field")
        return fields


class Function(StrictModel):
    name: str = Field(pattern=r"^[\w.:/-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    cache_control: Any = Field(None, exclude=True)


class Tool(LenientModel):
    type: Literal["function"]
    function: Function


class AllowedTools(StrictModel):
    mode: Literal["auto", "required"] = "auto"
    tools: list[Tool] = Field(max_length=MAX_TOOLS)


class AllowedToolsChoice(StrictModel):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ModelField(StrictModel):
    model: str | None = Field(None, description="If given, it must be the served model's name.")


class ChatFields(StrictModel):
    messages: Annotated[list[Message], Field(min_length=1), FAIL_FAST] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = Field(False, description="The completion continues the last message.")
    chat_template_kwargs: dict[str, Any] = Field({}, description="Variables for the template.")
    reasoning_effort: ReasoningEffort | None = None

    @field_validator("messages", mode="before")
    @classmethod
    def _check_num_parts(cls, messages: Any) -> Any:
        if isinstance(messages, list):
            values = (value for each in messages[:MAX_MESSAGES] if isinstance(each, dict) for value in each.values())
            if len(messages) + sum(len(value) for value in values if isinstance(value, list)) > MAX_MESSAGES:
                raise ValueError(f"with their parts and tool calls, there are more than {MAX_MESSAGES:,}")
        return messages


class ToolFields(StrictModel):
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | Tool | AllowedToolsChoice = "auto"


class PromptOrChat(ChatFields):
    prompt: str | TokenIds | None = None
    add_special_tokens: bool = Field(True, description="For a text prompt; a chat template writes its own.")

    @model_validator(mode="after")
    def _check_one_input(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("give either prompt or messages")
        return self


class SamplingFields(StrictModel):
    max_tokens: NonNegativeInt64 | None = Field(
        None, validation_alias=AliasChoices("max_tokens", "max_new_tokens", "max_completion_tokens")
    )
    min_tokens: NonNegativeInt64 = Field(0, description="No stop condition applies to this many tokens.")
    temperature: float = Field(1, ge=0, description="0 is greedy.")
    top_p: float = Field(1, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**63, description="0 and -1 keep all.")
    min_p: float = Field(0, ge=0, le=1)
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: StopString | Annotated[list[StopString], Field(max_length=MAX_STOP_STRINGS)] = []
    stop_token_ids: TokenIds = Field([], max_length=MAX_STOP_TOKENS)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    logit_bias: dict[TokenIdKey, Annotated[float, Field(ge=-100, le=100)]] = {}
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    repetition_penalty: float = Field(1, ge=0.01, le=100)
    response_format: Annotated[TextFormat | SchemaFormat | RegexFormat, Field(discriminator="type")] | None = None
    structured_outputs: StructuredOutputs | None = None
    skip_special_tokens: bool = True
    cache_salt: str = Field("", description="Only requests with the same salt share prefixes.")
    prompt_cache_retention: str = Field("in-memory", description='How long to evict this prefix last, such as "24h".')
    priority: int = Field(0, ge=-(2**63), lt=2**63, description="A lower value is scheduled sooner.")

    @field_validator("prompt_cache_retention")
    @classmethod
    def _check_retention(cls, retention: str) -> str:
        parse_retention_seconds(retention)
        return retention

    @model_validator(mode="after")
    def _check_one_format(self) -> Self:
        if self.structured_outputs and self.response_format and self.response_format.type != "text":
            raise ValueError("give either response_format or structured_outputs")
        return self

    @model_validator(mode="after")
    def _check_min_tokens(self) -> Self:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens is {self.min_tokens}, which is more than max_tokens, {self.max_tokens}")
        return self

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _check_num_biases(cls, biases: Any) -> Any:
        """pydantic would check a mapping's length only after each of its entries."""
        if isinstance(biases, dict) and len(biases) > MAX_BIASES:
            raise ValueError(f"there are more than {MAX_BIASES:,} entries")
        return biases

    @model_validator(mode="before")
    @classmethod
    def _merge_max_tokens_aliases(cls, fields: Any) -> Any:
        """Some clients send the limit under two of its names."""
        names = ("max_tokens", "max_new_tokens", "max_completion_tokens")
        if not isinstance(fields, dict):
            return fields
        given_names = [name for name in names if fields.get(name) is not None]
        if any(fields[name] != fields[given_names[0]] for name in given_names):
            raise ValueError(f"{' and '.join(given_names)} are the same limit, and they differ")
        return {name: value for name, value in fields.items() if name not in given_names[1:]}


class GenerationFields(SamplingFields, ModelField):
    """The fields that every generation route has."""

    stream: bool = False


class LogprobFields(StrictModel):
    logprobs: NumTopLogprobs | None = Field(None, description="How many alternatives to give beside each token's own.")
    prompt_logprobs: bool | NumTopLogprobs = Field(False, description="true, or how many alternatives.")


class GenerateRequest(GenerationFields, PromptOrChat, LogprobFields):
    pass


class StreamOptions(StrictModel):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False


class OpenAIRequest(GenerationFields):
    n: int = Field(1, ge=1, le=MAX_SAMPLES)
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    # These can't change the output.
    user: Any = None
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    prompt_cache_options: Any = None
    cache_control: Any = None
    request_id: Any = None
    session_id: Any = None
    # Nor can these, at the only values that are accepted.
    use_beam_search: Literal[False] = False
    length_penalty: float = Field(1, ge=1, le=1)
    spaces_between_special_tokens: Literal[True] = True


class CompletionRequest(OpenAIRequest):
    prompt: (
        str
        | TokenIds
        | Annotated[list[str], Field(max_length=MAX_PROMPTS), FAIL_FAST]
        | Annotated[list[TokenIds], Field(max_length=MAX_PROMPTS), FAIL_FAST]
    )
    add_special_tokens: bool = True
    logprobs: NumTopLogprobs | None = None
    echo: bool = False
    best_of: int | None = None
    suffix: Literal[""] = ""

    @model_validator(mode="after")
    def _check_best_of(self) -> Self:
        if self.best_of not in (None, 1, self.n):
            raise ValueError("best_of is supported only where it equals n")
        return self


class ChatRequest(OpenAIRequest, ChatFields, ToolFields):
    messages: Annotated[list[Message], Field(min_length=1), FAIL_FAST]
    logprobs: bool = False
    top_logprobs: NumTopLogprobs = 0
    parallel_tool_calls: bool = True
    modalities: list[Literal["text"]] = Field([], max_length=1)
    prediction: Any = None  # a hint for speed
    verbosity: Literal["low", "medium", "high"] | None = None  # a hint that only OpenAI's own models take
    echo: Literal[False] = False
    add_special_tokens: Literal[False] = False
    include_reasoning: Literal[True] = True

    @model_validator(mode="after")
    def _check_top_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs: true")
        return self


class TokenizeRequest(ModelField, PromptOrChat, ToolFields):
    prompt: str | None = None


class DetokenizeRequest(ModelField):
    tokens: TokenIds
