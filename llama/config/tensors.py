"""The names and shapes of the tensors that a config calls for."""

from typing import Literal, NamedTuple


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    initializer: Literal["uniform", "ones", "norm", "A_log", "dt_bias"] = "uniform"  # for --random-weights


TensorSpecs = dict[str, TensorSpec]  # by name


def describe_linear(name: str, *shape: int, bias: bool = False) -> TensorSpecs:
    specs = {f"{name}.weight": TensorSpec(shape)}
    if bias:
        specs[f"{name}.bias"] = TensorSpec(shape[:1])
    return specs


def describe_norm(name: str, width: int) -> TensorSpecs:
    return {f"{name}.weight": TensorSpec((width,), "norm")}


def describe_submodule(name: str, specs: TensorSpecs) -> TensorSpecs:
    return {f"{name}.{key}": spec for key, spec in specs.items()}
