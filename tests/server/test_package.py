"""The `stateserve` package, in users' scripts."""

import subprocess
import sys

import pytest

from tests.utils.server import BACKEND, DEVICE


def run_script(directory, source, *arguments):
    script = directory / "script.py"
    script.write_text(source)
    return subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True, timeout=600)


def test_import_loads_no_large_library(tmp_path):
    (tmp_path / "cache").mkdir()  # a directory with no __init__.py shadows nothing
    source = """
import sys
from stateserve import BlockRange, CacheComponent, CacheStrategy, PagedKV, RecurrentState, SlidingWindow, UserError
print({"torch", "fastapi", "pydantic", "transformers"} & sys.modules.keys())
from stateserve import GenerateOutput, SamplingParams
print({"torch", "fastapi", "starlette"} & sys.modules.keys())
"""
    result = run_script(tmp_path, source)
    assert (result.stdout, result.stderr) == ("set()\nset()\n", "")


@pytest.mark.parametrize("name", ["server.py", "cache.py", "llama.py", "cache/__init__.py"])
def test_shadowing_module_is_named_and_not_run(tmp_path, name):
    path = tmp_path / name
    path.parent.mkdir(exist_ok=True)
    path.write_text("print('imported')")
    result = run_script(tmp_path, "import stateserve")
    assert result.stdout == "" and f"ImportError: {path} shadows" in result.stderr


@pytest.mark.parametrize("first_line", ["", "import transformers"])
def test_script_without_a_main_guard_can_also_use_transformers(tmp_path, byte_level_directory, first_line):
    source = f"""{first_line}
import os, sys
from stateserve import LLM, SamplingParams

verbosity = os.environ.get("TRANSFORMERS_VERBOSITY")
with LLM(sys.argv[1], device={DEVICE!r}, backend={BACKEND!r}, cache_budget="1MiB", kv_dtype="float32") as llm:
    [output] = llm.generate("Once upon", SamplingParams(max_tokens=4, temperature=0))
assert os.environ.get("TRANSFORMERS_VERBOSITY") == verbosity

from transformers import AutoModelForCausalLM, AutoTokenizer

inputs = AutoTokenizer.from_pretrained(sys.argv[1])("Once upon", return_tensors="pt").input_ids
expected = AutoModelForCausalLM.from_pretrained(sys.argv[1]).generate(inputs, max_new_tokens=4)
print(output.token_ids == expected[0, -4:].tolist())
"""
    result = run_script(tmp_path, source, byte_level_directory)
    assert result.stdout == "True\n", result.stderr
