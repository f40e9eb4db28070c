import os
import shutil
import string
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from cache.strategies.registry import ENTRY_POINT_GROUP, find_entry_points
from tests.utils.checkpoint import save_checkpoint
from tests.utils.server import COMMAND

HTML = "<img src=x onerror=window.injected=1>"
TOKEN_TEXTS = ["<unk>", "<s>", "</s>", HTML, *string.printable]

EXAMPLE_PLUGIN = Path(__file__).parents[2] / "examples" / "chunked_attention" / "chunked_attention.py"
MARKUP_PLUGIN_NAME = "_<i>$a$[red]"
TEST_PLUGINS = """
from dataclasses import dataclass
from stateserve import PagedKV

@dataclass(frozen=True, kw_only=True)
class NeedsOption(PagedKV):
    size: int

class FaultyFormula(PagedKV):
    def format_retained_tokens(self):
        raise NotImplementedError("no formula")
"""
ENTRY_POINTS = f"""\
[{ENTRY_POINT_GROUP}]
chunked = chunked_attention:ChunkedAttention
{MARKUP_PLUGIN_NAME} = chunked_attention:ChunkedAttention
int8 = chunked_attention:ChunkedAttention
needs_option = tool_test_plugins:NeedsOption
faulty_formula = tool_test_plugins:FaultyFormula
unimportable = no_such_module:Strategy
"""


def run_cli(*arguments):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=600)


@pytest.fixture(scope="session")
def markup_checkpoint(tmp_path_factory):
    """A tiny GQA checkpoint with a character-level tokenizer. Its directory name and one token contain markup."""
    directory = save_checkpoint("gqa", tmp_path_factory.mktemp("reader") / "<i>$a$[red]", vocab_size=len(TOKEN_TEXTS))
    tokenizer = Tokenizer(models.BPE({text: token for token, text in enumerate(TOKEN_TEXTS)}, [], unk_token="<unk>"))
    tokenizer.decoder = decoders.Fuse()
    template = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template).save_pretrained(directory)
    return directory


@contextmanager
def install_plugins(site_directory):
    """Register the strategies of `ENTRY_POINTS` for this process and its subprocesses."""
    shutil.copy(EXAMPLE_PLUGIN, site_directory)
    (site_directory / "tool_test_plugins.py").write_text(TEST_PLUGINS)
    metadata_directory = site_directory / "tool_test_plugins-1.0.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Metadata-Version: 2.1\nName: tool-test-plugins\nVersion: 1.0\n")
    (metadata_directory / "entry_points.txt").write_text(ENTRY_POINTS)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site_directory)
        patch.setenv("PYTHONPATH", str(site_directory), prepend=os.pathsep)
        find_entry_points.cache_clear()
        try:
            yield
        finally:
            find_entry_points.cache_clear()


@pytest.fixture
def plugins(tmp_path_factory):
    with install_plugins(tmp_path_factory.mktemp("site")):
        yield


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])


@pytest.fixture
def page(browser):
    """A page that records its requests' URLs in `requested`, and fails the test on a JavaScript error."""
    page = browser.new_page(viewport={"width": 1280, "height": 900})
    errors = []
    page.requested = []
    page.on("request", lambda request: page.requested.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert not errors
