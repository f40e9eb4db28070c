import pytest

from cache.common.errors import UserError
from cache.common.units import parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [("512MiB", 512 << 20), ("2GB", 2 * 10**9), (" 1.5 gib ", 3 << 29), ("4096", 4096), ("64Ki", 65536), ("7B", 7)],
)
def test_size_is_parsed(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "MiB", "-1GB", "1,5GB", "1e9", "12 parsecs"])
def test_invalid_size_is_rejected(text):
    with pytest.raises(UserError, match="is not a size"):
        parse_size(text)
