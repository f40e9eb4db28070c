import os
from pathlib import Path

import pytest

from tests.server import models


@pytest.fixture(scope="package")
def model_directory(tmp_path_factory):
    return models.save_byte_level(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def confined_env(tmp_path_factory):
    """Environment variables for Ray. The teardown fails if any process tried to reach a non-loopback host."""
    log_path = tmp_path_factory.mktemp("confined") / "blocked.log"
    log_path.touch()
    python_path = [str(Path(__file__).parent / "confined"), os.environ.get("PYTHONPATH")]
    yield {
        "PYTHONPATH": os.pathsep.join(filter(None, python_path)),
        "BLOCKED_CONNECTIONS_LOG": str(log_path),
        "STATESERVE_DEVICE": "cpu",
    }
    assert log_path.read_text() == ""
