"""Vector code for kernels, written as Python expressions that emit LLVM IR.

A `@vectorized` function runs once for each place that calls it, while the kernel compiles. LLVM
then fits it to the CPU: 16 lanes are one register with AVX-512, two with AVX2 and four on Arm. No
fast-math flag is set, so each operation rounds as IEEE 754 says.
"""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, get_type_hints

from llvmlite import ir
from numba import types
from numba.core import cgutils

from embank_kernels.cpu.memory import instruction
from embank_kernels.cpu.processor import has_avx512

LANES = 16

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()


def _operator(on_ints: str, on_floats: str = "") -> Callable[["Value", "Operand"], "Value"]:
    def apply(self: "Value", other: "Operand") -> "Value":
        left, right = _match(self, other)
        emit = getattr(self.builder, on_floats if self.is_float else on_ints)
        return Value(self.builder, emit(left, right))

    return apply


class Value:
    """A scalar or a vector in the code being emitted. Scalars and numbers spread over all lanes.

    Integers compare as signed, but are unsigned to `>>` and `//`.
    """

    def __init__(self, builder: Any, llvm: Any) -> None:
        self.builder, self.llvm = builder, llvm
        self.lanes: int = getattr(llvm.type, "count", 0)  # 0 for a scalar.
        self.element = llvm.type.element if self.lanes else llvm.type
        self.is_float = not isinstance(self.element, ir.IntType)

    __add__, __sub__ = _operator("add", "fadd"), _operator("sub", "fsub")
    __mul__, __truediv__ = _operator("mul", "fmul"), _operator("", "fdiv")
    __floordiv__ = _operator("udiv")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")

    def __lt__(self, other: "Operand") -> "Value":
        return self._compare("<", other)

    def __gt__(self, other: "Operand") -> "Value":
        return self._compare(">", other)

    def equals(self, other: "Operand") -> "Value":
        return self._compare("==", other)

    def __abs__(self) -> "Value":
        return self._call("fabs")

    def __getitem__(self, lanes: Iterable[int]) -> "Value":
        return self.join(self, lanes)

    def join(self, other: "Value", lanes: Iterable[int] | None = None) -> "Value":
        """The lanes of both vectors in a row, or the ones named."""
        picked = self.constant(I32, list(lanes or range(2 * self.lanes)))
        return Value(self.builder, self.builder.shuffle_vector(self.llvm, other.llvm, picked.llvm))

    def constant(self, element: Any, numbers: float | list[Any]) -> "Value":
        kind = ir.VectorType(element, len(numbers)) if isinstance(numbers, list) else element
        return Value(self.builder, ir.Constant(kind, numbers))

    def spread(self, lanes: int = LANES) -> "Value":
        empty = ir.Constant(ir.VectorType(self.element, 1), None)
        single = Value(self.builder, self.builder.insert_element(empty, self.llvm, I32(0)))
        return single[[0] * lanes]

    def view(self, element: Any) -> "Value":
        """The same bits, as lanes of another type."""
        lanes = self.lanes * size_of(self.element) // size_of(element)
        return Value(self.builder, self.builder.bitcast(self.llvm, type_of(element, lanes)))

    def to(self, element: Any, signed: bool = False) -> "Value":
        """The same numbers in another type. Floats become integers by dropping the fraction."""
        widens = size_of(element) > size_of(self.element)
        if self.is_float == isinstance(element, ir.IntType):
            cast = "fptosi" if self.is_float else "sitofp"
        elif self.is_float:
            cast = "fpext" if widens else "fptrunc"
        else:
            cast = ("sext" if signed else "zext") if widens else "trunc"
        emit = getattr(self.builder, cast)
        return Value(self.builder, emit(self.llvm, type_of(element, self.lanes)))

    def where(self, condition: "Value", otherwise: "Operand") -> "Value":
        chosen, other, mask = _match(self, otherwise, condition)
        return Value(self.builder, self.builder.select(mask, chosen, other))

    def min(self, other: "Operand", signed: bool = True) -> "Value":
        return self.where(self._compare("<", other, signed), other)

    def max(self, other: "Operand", signed: bool = True) -> "Value":
        return self.where(self._compare(">", other, signed), other)

    def rint(self) -> "Value":
        return self._call("rint")

    def sqrt(self) -> "Value":
        return self._call("sqrt")

    def low_bits_to_float(self, bits: int) -> "Value":
        """The number in the lowest bits, at most four, of each of 16 lanes of 32 bits."""
        if not has_avx512():
            return (self & (1 << bits) - 1).to(F32)
        # A permutation reads four bits of each index, so it masks and converts in one instruction.
        table = self.constant(F32, [index % 2**bits for index in range(LANES)])
        return _intrinsic("x86.avx512.permvar.sf.512", table.llvm.type, table, self)

    def saturated_bytes(self) -> "Value":
        """Lanes of 32 bits, each clamped to a byte."""
        if not has_avx512() or self.lanes != 4 * LANES:
            return self.max(0).min(255).to(I8)  # For AVX2, LLVM finds the packing instructions.
        parts, words, octets = self.split(), type_of(I16, 2 * LANES), type_of(I8, 4 * LANES)
        halves = [_intrinsic("x86.avx512.packssdw.512", words, *parts[n : n + 2]) for n in (0, 2)]
        packed = _intrinsic("x86.avx512.packuswb.512", octets, *halves).view(I32)
        # Packing interleaves its inputs, in pieces of four lanes.
        return packed[[lane % 4 * 4 + lane // 4 for lane in range(LANES)]].view(I8)

    def is_number_with(self, other: "Value") -> "Value":
        """Whether neither is NaN."""
        return Value(self.builder, self.builder.fcmp_ordered("ord", *_match(self, other)))

    def multiply_add(self, factor: "Operand", addend: "Operand") -> "Value":
        """Rounds once on a CPU that can fuse the two, and twice on any other."""
        return self._call("fmuladd", factor, addend)

    def reduce(self, combine: Callable[["Value", "Value"], "Value"], lanes: int = 0) -> "Value":
        """Combines the halves until `lanes` are left, or a scalar."""
        if self.lanes == lanes:
            return self
        if self.lanes == 1:
            return Value(self.builder, self.builder.extract_element(self.llvm, I32(0)))
        return combine(*self.halves()).reduce(combine, lanes)

    def halves(self) -> tuple["Value", "Value"]:
        return self[range(self.lanes // 2)], self[range(self.lanes // 2, self.lanes)]

    def split(self) -> list["Value"]:
        """Splits it into vectors of 16 lanes."""
        return [self[range(lane, lane + LANES)] for lane in range(0, self.lanes, LANES)]

    def _compare(self, symbol: str, other: "Operand", signed: bool = True) -> "Value":
        on_ints = self.builder.icmp_signed if signed else self.builder.icmp_unsigned
        emit = self.builder.fcmp_ordered if self.is_float else on_ints
        return Value(self.builder, emit(symbol, *_match(self, other)))

    def _call(self, intrinsic: str, *others: "Operand") -> "Value":
        first, *rest = (Value(self.builder, each) for each in _match(self, *others))
        suffix = f"v{first.lanes}f32" if first.lanes else "f32"
        return _intrinsic(f"{intrinsic}.{suffix}", first.llvm.type, first, *rest)


Operand = Value | float


def size_of(element: Any) -> int:
    return int(element.width) // 8 if isinstance(element, ir.IntType) else 2 + 2 * (element == F32)


def type_of(element: Any, lanes: int) -> Any:
    return ir.VectorType(element, lanes) if lanes else element


def joined(pieces: Sequence[Value]) -> Value:
    """The lanes of one, two, four or more vectors of one size in a row."""
    half = len(pieces) // 2
    return joined(pieces[:half]).join(joined(pieces[half:])) if half else pieces[0]


def reduce_each(vectors: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """Reduces each of 16 vectors to its own lane of the result, two vectors at every step."""

    def merge(first: Value, second: Value, step: int) -> Value:
        kept = [lane + (LANES - step if lane & step else 0) for lane in range(LANES)]
        return combine(first.join(second, kept), first.join(second, [n + step for n in kept]))

    while step := len(vectors) // 2:
        vectors = [merge(vectors[n], vectors[n + step], step) for n in range(step)]
    return vectors[0]


def _intrinsic(name: str, returns: Any, *arguments: Value) -> Value:
    builder, operands = arguments[0].builder, [each.llvm for each in arguments]
    signature = ir.FunctionType(returns, [each.type for each in operands])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}")
    return Value(builder, builder.call(function, operands))


def _match(first: Value, *others: Operand) -> list[Any]:
    lanes = max(each.lanes for each in (first, *others) if isinstance(each, Value))
    matched = []
    for each in (first, *others):
        if not isinstance(each, Value):
            each = first.constant(first.element, [each] * lanes if lanes else each)
        matched.append((each if each.lanes == lanes else each.spread(lanes)).llvm)
    return matched


# What a `@vectorized` function may take and return.
Int = Annotated[Value, types.int64]
Flag = Annotated[Value, types.boolean]
Float = Annotated[Value, types.float32]


def vectorized(function: Callable[..., Value | None]) -> Callable[..., Any]:
    """Makes a function of Values callable from kernels, with the types in its annotations."""
    hints = get_type_hints(function, include_extras=True).values()
    *takes, returns = (getattr(hint, "__metadata__", [types.void])[0] for hint in hints)

    def emit(builder: Any, *arguments: Any) -> Any:
        result = function(*(Value(builder, argument) for argument in arguments))
        return result and result.llvm

    first = inspect.Parameter("builder", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    parameters = inspect.signature(function).parameters.values()
    emit.__signature__ = inspect.Signature([first, *parameters])  # type: ignore[attr-defined]
    emit.__name__ = function.__name__
    return instruction(returns, *takes)(emit)  # type: ignore[no-any-return]
