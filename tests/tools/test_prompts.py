"""Reading the file of --prompts."""

import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cache.common.errors import UserError
from server.tools.loadtest.prompts import read_prompts

EXPECTED_PROMPTS = ["Hello, world", "Größe; 大小"]
CHAT = [{"role": "user", "content": "Hi"}]


def write_and_read(directory, name, content, **options):
    path = directory / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_prompts(path, **options)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffHello, world\r\n\r\n  Größe; 大小  "),
        ("a.csv", 'id,prompt\n1,"Hello, world"\n2,Größe; 大小\n'),
        ("A.CSV", '\ufeffsep=;\r\nOur prompts;;\r\n\r\nId; Prompt ;\r\n1;Hello, world;\r\n;;\r\n2;"Größe; 大小";\r\n'),
        ("a.csv", "prompt\nHello, world\nprompt\nGröße; 大小"),
        ("a.tsv", "prompt\tid\nHello, world\t1\nGröße; 大小\t2\n"),
        ("a.jsonl", '{"prompt": "Hello, world", "id": 1}\n\n"Größe; 大小"'),
        ("a.json", '[\n {"prompt": "Hello, world"},\n {"prompt": "Größe; 大小"}\n]'),
    ],
)
def test_common_file_variants_are_parsed(tmp_path, name, content):
    assert write_and_read(tmp_path, name, content) == EXPECTED_PROMPTS


def test_token_ids_chats_and_named_columns_are_parsed(tmp_path):
    assert write_and_read(tmp_path, "a.jsonl", '{"prompt": [1, 2]}\n[3]') == [[1, 2], [3]]
    transcript = {"messages": [*CHAT, {"role": "assistant", "content": "Hello"}]}
    assert write_and_read(tmp_path, "a.jsonl", json.dumps(transcript)) == [CHAT]
    assert write_and_read(tmp_path, "a.csv", "prompt,question\na,b", column="Question") == ["b"]


def test_sharegpt_and_openai_batch_files_are_parsed(tmp_path):
    turns = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
    sharegpt = [{"id": "a", "conversations": turns}, {"id": "b", "conversations": []}]
    assert write_and_read(tmp_path, "a.json", json.dumps(sharegpt, indent=2)) == [CHAT]
    batch = [{"custom_id": "a", "method": "POST", "body": body} for body in ({"messages": CHAT}, {"prompt": "Hi"})]
    assert write_and_read(tmp_path, "a.jsonl", "\n".join(map(json.dumps, batch))) == [CHAT, "Hi"]


def test_ignored_timestamps_and_output_lengths_point_to_trace(tmp_path, caplog):
    write_and_read(tmp_path, "a.csv", "id,prompt\n1,a")
    assert not caplog.text
    write_and_read(tmp_path, "a.jsonl", '{"timestamp": 0, "prompt": "a", "output_length": 5}')
    assert "ignores 'timestamp' and 'output_length'" in caplog.text and "--trace" in caplog.text
    with pytest.raises(UserError, match="--trace"):
        write_and_read(tmp_path, "a.jsonl", '{"timestamp": 0, "input_length": 5, "output_length": 5}')
    with pytest.raises(UserError, match="--trace"):
        write_and_read(tmp_path, "a.csv", "TIMESTAMP,ContextTokens,GeneratedTokens\n0,5,5")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n", "no prompts"),
        ("a.txt", "Größe".encode("cp1252"), "save it as UTF-8"),
        ("a.txt", "Hello".encode("utf-16-le"), "save it as UTF-8"),
        ("a.csv", "id,text\n1,a", "--column.*id,text"),
        ("a.csv", "prompt,prompt\na,b", "more than once"),
        ("a.csv", "id,prompt\n1,a\n2,Hello, world", "line 3 has more cells"),
        ("a.csv", 'id,prompt\n1,"a\n2,b', "line 2 has an unmatched quote"),
        ("a.jsonl", '"a"\n{"prompt": }', "line 2, column 12"),
        ("a.jsonl", '"a"\n{"text": "b"}', "line 2.*'text'.*--column"),
        ("a.jsonl", '{"prompt": null}', "line 1.*not null"),
        pytest.param("a.jsonl", "[" * 100_000, "line 1", id="nested"),
    ],
)
def test_invalid_file_error_names_the_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        write_and_read(tmp_path, name, content)


_TEXTS = st.text(st.sampled_from("ab \n\t,;|\"'\\é\u2028")).map(str.strip).filter(bool)


@given(prompts=st.lists(_TEXTS, min_size=1), delimiter=st.sampled_from(",;\t|"), num_other_columns=st.integers(0, 2))
def test_csv_and_json_lines_round_trip(tmp_path_factory, prompts, delimiter, num_other_columns):
    table = tmp_path_factory.getbasetemp() / "written.csv"
    with table.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows(
            [*["x"] * num_other_columns, cell] for cell in ["prompt", *prompts]
        )
    assert read_prompts(table) == prompts
    lines = "\n".join(json.dumps({"prompt": prompt}, ensure_ascii=False) for prompt in prompts)
    assert write_and_read(table.parent, "written.jsonl", lines) == prompts
