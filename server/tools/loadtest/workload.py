"""Generates the prompts and the arrival times of a load test. The seed determines all of them."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from cache.common.errors import UserError
from server.tools.traces.tokens import COMMON_VOCAB_SIZE, list_ordinary_token_ids
from server.tools.traces.trace import Prompt

PromptFormat = Literal["text", "ids", "chat"]

#: Each word is one token in the common tokenizers, so a text prompt has about the requested number of tokens.
WORDS = (  # noqa: SIM905
    "the of and to in is that for it as with was on be by at this have from or one had not but what all were when we "
    "there can an your which their said if do will each about how up out them then she many some so these would other "
    "into has more her two like him see time could no make than first been its who now people my made over did down "
    "only way find use may water long little very after words called just where most know get through back much"
).split()
DEFAULT_OPEN_LOOP_SECONDS = 20
MIN_DEFAULT_CONVERSATIONS = 8


@dataclass(frozen=True, kw_only=True)
class Scenario:
    """One point of a sweep. Exactly one of `clients` and `rate` is set.

    The fields are report keys, and the `repr` is part of every seed, so renaming or adding a field changes the prompts.
    """

    clients: int | None = None
    rate: float | None = None  # in conversations/s
    conversations: int
    prompt_tokens: int | None  # added by each turn; None if the prompts come from --prompts
    output_tokens: int
    prefix_tokens: int = 0
    turns: int = 1

    @property
    def load_label(self) -> str:
        if self.rate:
            return f"{self.rate:.4g}/s"
        return "1 client" if self.clients == 1 else f"{self.clients} clients"


def compute_default_conversations(num_clients: int | None, rate: float | None) -> int:
    """Return the default of --requests."""
    num_conversations = 2 * num_clients if num_clients else math.ceil((rate or 0) * DEFAULT_OPEN_LOOP_SECONDS)
    return max(MIN_DEFAULT_CONVERSATIONS, num_conversations)


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Builds requests. The `key` of a method selects an independent random stream within a scenario."""

    prompt_format: PromptFormat
    seed: int
    vocab_size: int = COMMON_VOCAB_SIZE
    user_prompts: Sequence[Prompt] = ()
    request_fields: dict[str, Any] = field(default_factory=dict)  # added to every request body

    def generate_arrivals(self, scenario: Scenario, rate: float) -> Iterator[float]:
        return generate_poisson_arrivals(scenario.conversations, rate, self._create_rng(scenario, "arrivals"))

    def make_random_prompt(self, scenario: Scenario, key: object, num_tokens: int) -> Prompt:
        rng = self._create_rng(scenario, key)
        if self.prompt_format != "ids":
            return " ".join(rng.choices(WORDS, k=num_tokens))
        return rng.choices(list_ordinary_token_ids(self.vocab_size), k=num_tokens)

    def make_prefix(self, scenario: Scenario) -> Prompt:
        """Return the prefix that all conversations of `scenario` share."""
        prefix = self.make_random_prompt(scenario, "prefix", scenario.prefix_tokens)
        if self.prompt_format != "chat":
            return prefix
        return [{"role": "system", "content": prefix}] if prefix else []

    def make_prompt(self, scenario: Scenario, conversation_index: int, turn_index: int) -> Prompt:
        """Return the user's part of one turn."""
        if scenario.prompt_tokens is None:
            return self.user_prompts[(conversation_index * scenario.turns + turn_index) % len(self.user_prompts)]
        return self.make_random_prompt(scenario, (conversation_index, turn_index), scenario.prompt_tokens)

    def append_turn(self, history: Any, content: Any, role: str = "user") -> Prompt:
        """Return a new prompt: `history`, then `content`."""
        if self.prompt_format == "chat" and isinstance(content, str):
            content = [{"role": role, "content": content}]
        if self.prompt_format == "text" and history and role == "user":
            content = " " + content
        prompt: Prompt = history + content
        return prompt

    def build_request_body(self, scenario: Scenario, key: object, prompt: Prompt, max_tokens: int) -> dict[str, Any]:
        prompt_field = "messages" if self.prompt_format == "chat" else "prompt"
        sampling_seed = self.derive_seed(scenario, ("sampling", key))
        return {prompt_field: prompt, "max_tokens": max_tokens, "seed": sampling_seed} | self.request_fields

    def derive_seed(self, scenario: Scenario, key: object) -> int:
        return self._create_rng(scenario, key).getrandbits(31)

    def _create_rng(self, scenario: Scenario, key: object) -> random.Random:
        """The seed includes `scenario`, so that no scenario gets prefix cache hits on the prompts of another."""
        return random.Random(f"{self.seed} {scenario!r} {key}")


def choose_prompt_format(
    requested: PromptFormat | None, user_prompts: Sequence[Prompt], num_turns: int, model_entry: dict[str, Any]
) -> PromptFormat:
    """Validate `requested`, or choose a default.

    If `model_entry`, from /v1/models, has a `vocab_size`, token ids are preferred, because their length is exact.
    """
    element_types = {type(prompt[0]) for prompt in user_prompts}
    if int in element_types and len(element_types) > 1:
        raise UserError("the file of prompts mixes token ids with text; use one or the other")
    allowed: list[PromptFormat] = ["chat", "text"] if num_turns > 1 else ["text", "chat"]  # in order of preference
    if int in element_types:
        allowed = ["ids"]
    elif dict in element_types:
        allowed = ["chat"]
    elif not user_prompts:
        if "vocab_size" in model_entry and (num_turns == 1 or model_entry.get("has_tokenizer") is False):
            allowed.insert(0, "ids")
        else:
            allowed.append("ids")
    if requested and requested not in allowed:
        raise UserError(f"the given prompts can be sent as {' or '.join(allowed)}, not as {requested}")
    return requested or allowed[0]


def generate_poisson_arrivals(num_arrivals: int, rate: float, rng: random.Random) -> Iterator[float]:
    """Yield the arrival times of a Poisson process, in seconds. The first is zero."""
    return itertools.accumulate((rng.expovariate(rate) for _ in range(num_arrivals - 1)), initial=0.0)
