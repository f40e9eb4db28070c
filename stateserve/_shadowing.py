"""Importing this module raises `ImportError` if another module has the name of one of our top-level packages."""

from importlib.util import find_spec
from pathlib import Path

PACKAGE_NAMES = ("server", "llama", "cache")


def _check_package(name: str) -> None:
    """`find_spec` does not run the module that it finds."""
    expected_path = Path(__file__).resolve().parents[1] / name / "__init__.py"
    spec = find_spec(name)
    if spec is None or (spec.origin and Path(spec.origin).resolve() == expected_path):
        return
    path = spec.origin or next(iter(spec.submodule_search_locations or ()), name)
    raise ImportError(f"{path} shadows stateserve's package {name!r}; rename it", name=name, path=path)


for package_name in PACKAGE_NAMES:
    _check_package(package_name)
