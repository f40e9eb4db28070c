"""The passkey test: a number is stated at some depth of a long text, and the model must repeat it at the end."""

import itertools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from cache.common.errors import UserError
from server.processing.text.tokenizer import Tokenizer
from server.tools.loadtest.client import Client

PASSKEY_PREFIX = "\nThe secret code is"
PASSKEY_RANGE = range(10_000, 100_000)
NUM_EXTRA_OUTPUT_TOKENS = 2  # leaves space for a colon or a quotation mark before the number


@dataclass(frozen=True, kw_only=True)
class PasskeySample:
    length: int  # of the prompt and `max_tokens` together
    depth: float  # the fraction of the filler text that precedes the passkey
    passkey: str
    prompt: list[int]
    max_tokens: int


def build_passkey_samples(
    tokenizer: Tokenizer, filler_ids: list[int], lengths: Sequence[int], num_depths: int
) -> list[PasskeySample]:
    """Return a sample for each length and each of `num_depths` evenly spaced depths. The passkeys are seeded.

    `filler_ids` is repeated if it is too short, without its first token, which may be a BOS token.
    """
    generator = random.Random(0)
    question_ids = tokenizer.encode(PASSKEY_PREFIX, add_special_tokens=False)
    samples = []
    for length, depth_index in itertools.product(lengths, range(num_depths)):
        passkey = str(generator.choice(PASSKEY_RANGE))
        statement_ids = tokenizer.encode(f"{PASSKEY_PREFIX} {passkey}.\n", add_special_tokens=False)
        max_tokens = len(tokenizer.encode(f" {passkey}", add_special_tokens=False)) + NUM_EXTRA_OUTPUT_TOKENS
        num_filler_tokens = length - len(statement_ids) - len(question_ids) - max_tokens
        text_ids = [filler_ids[0], *itertools.islice(itertools.cycle(filler_ids[1:]), num_filler_tokens - 1)]
        depth = (depth_index + 0.5) / num_depths
        offset = max(1, round(depth * num_filler_tokens))
        prompt = text_ids[:offset] + statement_ids + text_ids[offset:] + question_ids
        samples.append(PasskeySample(length=length, depth=depth, passkey=passkey, prompt=prompt, max_tokens=max_tokens))
    return samples


async def measure_retrieval(
    client: Client, samples: Sequence[PasskeySample], on_stage: Callable[[str], None]
) -> dict[str, Any]:
    """Return the "retrieval" of a report row. A passkey is retrieved if the greedy completion contains it."""
    results = []
    for number, sample in enumerate(samples, 1):
        on_stage(f"passkey {number} of {len(samples)}")
        is_retrieved = sample.passkey in await _generate_answer(client, sample)
        results.append({"length": sample.length, "depth": sample.depth, "retrieved": is_retrieved})
    return {"retrieved": sum(result["retrieved"] for result in results), "total": len(results), "samples": results}


async def _generate_answer(client: Client, sample: PasskeySample) -> str:
    body = {
        "prompt": sample.prompt,
        "max_tokens": sample.max_tokens,
        "temperature": 0,
        "repetition_penalty": 1,  # generation_config.json may set one, which would penalize the passkey
    }
    async with client.request("/generate", body) as response:
        result = await response.json()
    if "error" in result:
        raise UserError(f"a passkey request failed: {result['error']['message']}")
    return str(result["text"])
