import json
import shutil

import pytest
import torch
import transformers as hf

from cache.common.errors import UserError
from server.processing.sampling_defaults import read_sampling_defaults
from tests.server.conftest import CHAT, COMPLETIONS, make_messages
from tests.utils.engine import make_prompt
from tests.utils.server import serve


def write_generation_config(directory, **values):
    (directory / "generation_config.json").write_text(json.dumps(values))
    return directory


def test_generation_config_gives_the_defaults(sentencepiece_directory, tmp_path):
    directory = shutil.copytree(sentencepiece_directory, tmp_path / "model")
    write_generation_config(directory, do_sample=True, top_k=1, repetition_penalty=1.5, eos_token_id=2)
    generated = hf.AutoModelForCausalLM.from_pretrained(directory).generate(
        torch.tensor([make_prompt(9)]), max_new_tokens=24
    )
    body = {"prompt": make_prompt(9), "max_tokens": 24, "seed": 0}
    with serve(directory, "--kv-dtype", "float32") as server:
        assert "top_k 1, repetition_penalty 1.5" in server.log
        default = server.post("/generate", **body, top_k=None)
        assert default["token_ids"] == generated[0, 9:].tolist()
        assert server.post(COMPLETIONS, **body)["choices"][0]["text"] == default["text"]
        choices = server.post(CHAT, messages=make_messages("a"), n=3, max_tokens=8)["choices"]
        assert len({choice["message"]["content"] for choice in choices}) == 1
        overridden = server.post("/generate", **body, top_k=0, repetition_penalty=1)["token_ids"]
        assert overridden != default["token_ids"]
    with serve(directory, "--kv-dtype", "float32", "--generation-config", "none") as server:
        assert server.post("/generate", **body)["token_ids"] == overridden


@pytest.mark.parametrize(
    "values, expected",
    [
        ({"do_sample": False, "temperature": 0.7}, {"temperature": 0}),
        ({"temperature": 0.6, "top_k": 20.0, "top_p": None, "max_length": 20}, {"temperature": 0.6, "top_k": 20}),
        ({}, {}),
    ],
)
def test_sampling_defaults_are_read(tmp_path, values, expected):
    assert read_sampling_defaults(write_generation_config(tmp_path, **values)) == expected


def test_invalid_sampling_default_names_the_key(tmp_path):
    with pytest.raises(UserError, match=r"generation_config.json: top_p is 7.*--generation-config none"):
        read_sampling_defaults(write_generation_config(tmp_path, top_p=7))
