"""Reading and scaling traces, and building their prompts."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cache.common.errors import UserError
from server.tools.traces import reader
from server.tools.traces.tokens import PromptBuilder
from server.tools.traces.trace import Trace, TraceRequest

HEADER = "timestamp,prompt_tokens,output_tokens\n"
JSON_ROW = '{"timestamp": 0, "input_length": 600, "output_length": 1}'


@pytest.fixture
def read_trace(tmp_path):
    def write_and_read(content, **options):
        path = tmp_path / "trace.txt"
        path.write_text(content, encoding="utf-8", newline="")
        return reader.read_trace(path, **options)

    return write_and_read


def build_prompts(trace, seed=0):
    builder = PromptBuilder(range(100, 30_000), seed)
    return [builder.build_prompt(index, request) for index, request in enumerate(trace.requests)]


def count_common_tokens(first, second):
    differences = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


@pytest.mark.parametrize(
    "content",
    [
        '{"timestamp": 500, "input_length": 1200, "output_length": 7, "hash_ids": [0, 1, 2]}\n'
        '{"timestamp": 2000, "input_length": 30, "output_length": 9, "hash_ids": [3.0]}\n',
        "TIMESTAMP,ContextTokens,GeneratedTokens\r\n2023-11-16 23:59:59.0000000,1200,7\r\n"
        "2023-11-17 00:00:00.5000000,30,9\r\n",
        "Timestamp,Model,Request tokens,Response tokens\n5,a,1200,7\n6,a,0,0\n6.5,b,30,9\n",
        "\ufeffOur traffic;;\n\nTime; Prompt Tokens ;Output-Tokens\n2,5;30;9\n;;\n1;1.200;7\n",
        HEADER + '11/16/2023 12:00:00 AM,"1,200",7.000\n11/16/2023 12:00:01.5 AM,30,9\n',
        HEADER + "2025-01-01T01:00:00+01:00,1200,7\n2025-01-01T00:00:01.5Z,30,9\n",
        HEADER + "1700000000000,1200,7\n1700000001500,30,9\n",
        "timestamp,input_length,output_length\n1700000000,1200,7\n1700000001.5,30,9\n",
        '[\n{"timestamp_ms": "0", "input_tokens": 1200, "max_tokens": 7},\n'
        '{"timestamp_ms": 1500, "input_tokens": 30, "max_tokens": 9, "session_id": null}\n]',
    ],
    ids=["mooncake", "azure", "burstgpt", "spreadsheet", "dates", "zones", "unix-ms", "unix-s", "array"],
)
def test_formats_give_the_same_requests(read_trace, content):
    assert [request[:3] for request in read_trace(content).requests] == [(0, 1200, 7), (1.5, 30, 9)]


def test_time_unit_overrides_the_default(read_trace):
    assert read_trace(HEADER + "0,1,1\n500,1,1", time_unit="ms").duration_seconds == 0.5


def test_failed_requests_are_counted_and_later_rows_are_not_read(read_trace):
    trace = read_trace(HEADER + "0,5,0\n1,5,5\n2,5,5\nmalformed", max_requests=2)
    assert (len(trace.requests), trace.num_skipped_rows) == (2, 1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no requests"),
        ("a,b\n1,2", "no header names the columns"),
        (HEADER + "0,1,1\n\n1,-5,1", "line 4: 'prompt_tokens' must be a whole number"),
        (HEADER + "0,1.5,1", "line 2: 'prompt_tokens'"),
        (HEADER + "0,1,1e30", "line 2: 'output_tokens'"),
        (HEADER + "0,1", "line 2: there is no value for output_length"),
        (HEADER + "nan,1,1", "line 2: 'timestamp'"),
        (HEADER + "01/02/2024 10:00,1,1", "line 2.*unambiguous"),
        (HEADER + "0,1,1\n2024-01-01,1,1", "line 3.*in every row"),
        (HEADER + "0,1,1\n1e15,1,1", "line 3.*from the first row's"),
        (f"{JSON_ROW}\n{JSON_ROW[:-1]}\n{JSON_ROW}", "line 2 is not valid JSON"),
        (f"{JSON_ROW}\n{JSON_ROW[:25]}", "line 2"),
        (f"{JSON_ROW}\n7", "line 2: a row must be an object"),
        (f'[\n{JSON_ROW},\n\n{{"timestamp": 1}}]', "line 4: there is no value"),
        (JSON_ROW.replace("600", "true"), "line 1: 'input_length'"),
        (JSON_ROW.replace("}", ', "hash_ids": [1, 2, 3]}'), "line 1: 'hash_ids' has 3 ids"),
        (JSON_ROW.replace("}", ', "hash_ids": [[1]]}'), "line 1: 'hash_ids' must be"),
        (JSON_ROW.replace("}", ', "prefix_id": "a"}'), "line 1: 'prefix_id' needs prefix_length"),
    ],
)
def test_malformed_row_error_has_its_line_number(read_trace, content, message):
    with pytest.raises(UserError, match=message):
        read_trace(content)


def test_too_many_requests_are_rejected(read_trace, monkeypatch):
    monkeypatch.setattr(reader, "MAX_REQUESTS", 2)
    with pytest.raises(UserError, match="at most 2 requests"):
        read_trace(HEADER + "0,1,1\n" * 3)


def test_sessions_and_named_prefixes_are_shared(read_trace):
    trace = read_trace(
        "timestamp,prompt_tokens,output_tokens,session_id,prefix_id,prefix_length\n"
        "0,100,1,a,system,40\n1,150,1,a,system,40\n2,90,1,b,system,40\n3,120,1,a,system,40\n4,100,1,,,\n"
    )
    first, *others = build_prompts(trace)
    # The fourth prompt is shorter than its session's previous one, so it has another history.
    assert [count_common_tokens(first, other) for other in others] == [100, 40, 40, 0]


def test_given_prompts_keep_their_prefixes(read_trace):
    rows = [{"timestamp": 0, "prompt": "Größe " * 10 + ending, "max_tokens": 1} for ending in ("yes", "no")]
    trace = read_trace("\n".join(map(json.dumps, rows)))
    assert count_common_tokens(*build_prompts(trace)) == 80 // 4
    with pytest.raises(UserError, match="has the prompts themselves"):
        trace.scale_lengths(0.5)


@given(
    num_shared_blocks=st.integers(0, 30),
    num_other_tokens=st.integers(1, 1500),
    factor=st.sampled_from([1, 1 / 32, 0.013, 0.5, 3]),
)
def test_scaled_prompts_share_the_scaled_prefix(num_shared_blocks, num_other_tokens, factor):
    num_shared = 512 * num_shared_blocks
    length = num_shared + 512 + num_other_tokens
    span_ends = tuple(range(512, num_shared + 513, 512))
    requests = [TraceRequest(0, length, 1, (*range(num_shared_blocks), last), span_ends) for last in ("a", "b")]
    first, second = build_prompts(Trace(name="", requests=requests).scale_lengths(factor))
    assert len(first) == len(second) == pytest.approx(length * factor, abs=0.5)
    assert count_common_tokens(first, second) == pytest.approx(num_shared * factor, abs=0.5)


def test_seed_determines_the_prompts():
    trace = Trace(name="", requests=[TraceRequest(0, 200_000, 1, (1,), (150_000,))])
    (prompt,) = build_prompts(trace, seed=1)
    assert len(prompt) == 200_000 and [prompt] == build_prompts(trace, seed=1)
    assert count_common_tokens(prompt, *build_prompts(trace, seed=2)) == 0


@pytest.mark.parametrize("factor", [-1, float("nan"), float("inf"), 1e12])
def test_invalid_scales_are_rejected(read_trace, factor):
    trace = read_trace(HEADER + "0,1,1\n1,1,1")
    with pytest.raises(UserError, match="--time-scale"):
        trace.scale_time(factor)
    with pytest.raises(UserError, match="--length-scale"):
        trace.scale_lengths(factor)
