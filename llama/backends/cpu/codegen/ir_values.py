"""Integers, addresses and loops for code that is emitted directly as LLVM IR."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from llama.backends.cpu.codegen.pointers import BYTE, I64, emit_call, emit_pointer_cast, emit_prefetch

#: Emits those of a loop iteration's prefetches whose indices are in the range.
Prefetcher = Callable[[range], None]


@dataclass(frozen=True)
class IRValue:
    """An LLVM int64 or byte pointer whose operators emit instructions."""

    builder: ir.IRBuilder
    value: ir.Value

    def __add__(self, other: "IRValue | int") -> "IRValue":
        if self.value.type == I64:
            return IRValue(self.builder, self.builder.add(self.value, to_llvm(other)))
        return IRValue(self.builder, self.builder.gep(self.value, [to_llvm(other)]))

    def __mul__(self, other: "IRValue | int") -> "IRValue":
        return IRValue(self.builder, self.builder.mul(self.value, to_llvm(other)))

    def ceil_div(self, other: "IRValue | int") -> "IRValue":
        return IRValue(self.builder, self.builder.udiv((self + other + -1).value, to_llvm(other)))

    def clamp_max(self, limit: "IRValue | int") -> "IRValue":
        return IRValue(self.builder, emit_call(self.builder, "llvm.smin.i64", I64, self.value, to_llvm(limit)))

    def load(self, value_type: ir.Type) -> ir.Value:
        return self.builder.load(emit_pointer_cast(self.builder, self.value, value_type), align=1)

    def store(self, value: ir.Value) -> None:
        self.builder.store(value, emit_pointer_cast(self.builder, self.value, value.type), align=1)

    def load_pointer(self, index: "IRValue | int") -> "IRValue":
        """Load element `index` of the array of pointers at this address."""
        return IRValue(self.builder, (self + index * 8).load(BYTE.as_pointer()))


class IRVariable:
    """A mutable `IRValue`, such as a pointer that a loop advances."""

    def __init__(self, initial: IRValue) -> None:
        self._builder = initial.builder
        self._slot = cgutils.alloca_once_value(initial.builder, initial.value)

    def load(self) -> IRValue:
        return IRValue(self._builder, self._builder.load(self._slot))

    def exchange(self, new_value: IRValue) -> IRValue:
        """Store `new_value`, and return the previous value."""
        old_value = self.load()
        self._builder.store(new_value.value, self._slot)
        return old_value

    def post_increment(self, stride: IRValue | int) -> IRValue:
        return self.exchange(self.load() + stride)


def to_llvm(operand: IRValue | int) -> ir.Value:
    return I64(operand) if isinstance(operand, int) else operand.value


def unpack_fields(record: IRValue, record_class: Any) -> Any:
    """Return an instance of the named tuple `record_class` whose fields are the `IRValue`s in the struct `record`."""
    builder = record.builder
    return record_class._make(IRValue(builder, field) for field in cgutils.unpack_tuple(builder, record.value))


def make_prefetcher(get_address: Callable[[int], IRValue]) -> Prefetcher:
    def emit(indices: range) -> None:
        for address in map(get_address, indices):
            emit_prefetch(address.builder, address.value)

    return emit


@contextmanager
def emit_streaming_loop(num_iterations: IRValue) -> Iterator[IRValue]:
    """Yield the index of a loop that LLVM never unrolls. Unrolling was measured to cost up to 20% of the bandwidth."""
    builder = num_iterations.builder
    with cgutils.for_range(builder, num_iterations.value) as loop:
        yield IRValue(builder, loop.index)
        last_block = builder.basic_block
    hints = ir.MDValue(builder.module, [], name=str(len(builder.module.metadata)))
    hints.operands = (hints, builder.module.add_metadata(["llvm.loop.unroll.disable"]))
    last_block.terminator.set_metadata("llvm.loop", hints)
