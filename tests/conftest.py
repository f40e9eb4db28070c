import functools
import os

import pytest
import torch
from hypothesis import settings

from llama.device import choose_device

if choose_device("auto").type != "cuda":
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported, which transformers may do

from tests.utils.checkpoint import save_checkpoint

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A function that returns the directory of a checkpoint in `CONFIGS`, which is saved once for all tests."""

    @functools.cache
    def get_directory(name, dtype=torch.float32):
        return save_checkpoint(name, tmp_path_factory.mktemp(name), dtype)

    return get_directory
