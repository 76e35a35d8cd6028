"""Records: named fields in memory that Python, Numba, Triton and Rust all read.

    class Range(Record):
        start: int
        end: int

    class Bag(Record):
        ids: Range                  # Inline.
        weights: Span[Float32]      # The address and the length of an array that lies elsewhere.

    Bag.dtype       # [("ids", [("start", "<i8"), ("end", "<i8")]), ("weights", [...])]

An `int`, a `bool`, an `IntEnum` and a `float` each take 8 bytes, so a record has no gaps. Python
reads `bag.ids.end`, and so does a kernel: `cpu/records.py` teaches Numba these types. Other readers
take their offsets from `dtype`.
"""

import ctypes
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    ClassVar,
    Generic,
    Self,
    TypeVar,
    get_args,
    get_origin,
    overload,
)

import numpy as np
from numpy.typing import NDArray

Item = TypeVar("Item")

Float32 = Annotated[float, "float32"]  # Only as the item of a span.
Byte = Annotated[int, "uint8"]  # Likewise.
Ref = Annotated[Item, "ref"]  # The address of a record that lies elsewhere. It keeps nothing alive.


@dataclass(frozen=True)
class Inline:
    """`Annotated[Span[int], Inline(4)]` is four numbers within the record itself."""

    length: int


_origin: Any = get_origin


def is_ref(hint: Any) -> bool:
    return getattr(hint, "__metadata__", ()) == ("ref",)


def is_subclass(hint: Any, base: type) -> bool:
    return isinstance(hint, type) and issubclass(hint, base)


def dtype_of(hint: Any) -> np.dtype[Any]:
    """Of a field or an item with this annotation."""
    kind = _ctype_of(hint)
    dtype: np.dtype[Any] = np.dtype(getattr(kind, "dtype", kind))
    return dtype


def _ctype_of(hint: Any) -> Any:
    if is_subclass(hint, ctypes.Structure):
        return hint
    if is_subclass(hint, int) or is_ref(hint):
        return ctypes.c_int64
    if _origin(hint) is Span:
        return Span
    match getattr(hint, "__metadata__", ()):
        case [Inline(length)]:
            return _ctype_of(get_args(hint.__origin__)[0]) * length
        case ["float32" | "uint8" as name]:
            return np.ctypeslib.as_ctypes_type(name)
    if hint is float:
        return ctypes.c_double
    raise TypeError(f"a record cannot hold {hint}")


class _SpanField:
    """Keeps the span alive. Without a `__get__`, Python reads the one that it has set, whatever a
    kernel has done to the field since."""

    def __init__(self, name: str, raw: Any) -> None:
        self._name, self._raw = name, raw

    def __set__(self, record: Any, span: Any) -> None:
        self._raw.__set__(record, span)
        vars(record)[self._name] = span


def _converting(raw: Any, read: Any, write: Any) -> property:
    return property(lambda it: read(raw.__get__(it)), lambda it, to: raw.__set__(it, write(to)))


class _Declaring(type(ctypes.Structure)):  # type: ignore[misc]
    """Makes a class's annotations its fields. A subclass without any has those of its base."""

    def __init__(cls, *arguments: Any) -> None:
        super().__init__(*arguments)
        hints: dict[str, Any] = inspect.get_annotations(cls)
        if not (hints := {k: v for k, v in hints.items() if _origin(v) is not ClassVar}):
            return
        if taken := hints.keys() & {"dtype", "hints", "copy"}:
            raise TypeError(f"{cls.__name__} has fields that hide Record's own: {taken}")
        cls._fields_ = [(name, _ctype_of(hint)) for name, hint in hints.items()]
        cls.hints, cls.dtype = hints, np.dtype([(k, dtype_of(v)) for k, v in hints.items()])
        for name, hint in hints.items():
            raw = getattr(cls, name)
            if _origin(hint) is Span:
                setattr(cls, name, _SpanField(name, raw))
            elif is_subclass(hint, IntEnum):
                setattr(cls, name, _converting(raw, hint, int))
            elif is_ref(hint):
                setattr(cls, name, _converting(raw, hint.__origin__.from_address, ctypes.addressof))


if TYPE_CHECKING:  # To mypy, a ctypes structure has every attribute.
    from builtins import object as _RecordBase
    from builtins import object as _Structure
else:
    _Structure, _RecordBase = ctypes.Structure, _Declaring("_RecordBase", (ctypes.Structure,), {})


class Record(_RecordBase):
    """The base of a record's declaration. Fields that are not given start at zero."""

    dtype: ClassVar[np.dtype[np.void]]
    hints: ClassVar[dict[str, Any]]
    __hash__ = object.__hash__

    def __init__(self, **fields: Any) -> None:
        for name, value in fields.items():
            if name not in self.hints:
                raise TypeError(f"{type(self).__name__} has no field {name}")
            setattr(self, name, value)

    def copy(self) -> Self:
        """Of the fields alone, for a view whose memory is about to be used again."""
        return type(self).from_buffer_copy(self)  # type: ignore[attr-defined, no-any-return]


class Span(_Structure, Generic[Item]):
    """A contiguous array of one axis, as kernels see it. It keeps `array` alive.

    A kernel may index, slice and iterate over it, with no negative index, and has its bounds
    checked only under NUMBA_BOUNDSCHECK. In Python, an item that is a record is a view.
    """

    _fields_ = ("address", ctypes.c_int64), ("length", ctypes.c_int64)
    dtype = np.dtype([("address", np.int64), ("length", np.int64)])
    address: int

    def __init__(self, array: NDArray[Any], item: type[Item] | None = None) -> None:
        """`item` is the class of the array's records, if it has records."""
        if array.ndim != 1 or not array.flags.c_contiguous:
            raise ValueError("a span needs a contiguous array of one axis")
        self.address, self.length, self.array = array.ctypes.data, len(array), array
        self._record: Any = item if is_subclass(item, Record) else None

    @staticmethod
    def zeros(item: type[Item], length: int) -> "Span[Item]":
        return Span(np.zeros(length, dtype_of(item)), item)

    @staticmethod
    def empty(item: type[Item], length: int) -> "Span[Item]":
        return Span(np.empty(length, dtype_of(item)), item)

    @staticmethod
    def of(item: type[Item], items: Sequence[Item]) -> "Span[Item]":
        if not is_subclass(item, Record):
            return Span(np.array(items, dtype_of(item)))
        memory = bytearray().join(items)  # type: ignore[arg-type]
        return Span(np.ndarray(len(items), dtype_of(item), memory), item)

    def copy(self) -> "Span[Item]":
        return Span(self.array.copy(), self._record)

    def __len__(self) -> int:
        return len(self.array)

    def __iter__(self) -> Iterator[Item]:
        return (self[index] for index in range(len(self)))

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> "Span[Item]": ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Span(self.array[index], self._record)
        if self._record is None:
            return self.array.item(index)
        return self._record.from_buffer(self.array[index : index + 1].view(np.uint8))

    def __setitem__(self, index: int, item: Item) -> None:
        is_record = self._record is not None
        self.array[index] = np.ndarray((), self.array.dtype, item) if is_record else item  # type: ignore[arg-type]
