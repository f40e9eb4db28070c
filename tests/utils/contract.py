"""Checks the names that users see against those recorded in fixtures/contract/.

New names are allowed; a missing one fails. `RECORD_CONTRACT=1 pytest ...` adds the current names to the record.
"""

import os
from pathlib import Path

CONTRACT_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "contract"


def list_key_paths(value, prefix=""):
    """The dotted path of every key in a JSON value. Lists are flattened."""
    if isinstance(value, list):
        return {path for element in value for path in list_key_paths(element, prefix)}
    if not isinstance(value, dict):
        return set()
    paths = {prefix + key for key in value}
    return paths.union(*(list_key_paths(element, f"{prefix}{key}.") for key, element in value.items()))


def assert_contract_holds(subject, names):
    path = CONTRACT_DIRECTORY / f"{subject}.txt"
    if os.environ.get("RECORD_CONTRACT"):
        recorded = path.read_text().splitlines() if path.exists() else []
        path.write_text("".join(f"{name}\n" for name in sorted({*recorded, *names})))
    missing = set(path.read_text().splitlines()) - set(names)
    assert not missing, f"{subject} no longer has {sorted(missing)}"
