"""Checks of single arguments, whose errors name the argument and what it may be."""

from collections.abc import Mapping
from numbers import Integral
from typing import TypeVar

from embank.errors import InvalidRequest

T = TypeVar("T")


def choose(option: str, name: str, choices: Mapping[str, T]) -> T:
    try:
        return choices[name]
    except (KeyError, TypeError):
        raise InvalidRequest(f"{option} is {name!r}; use one of {', '.join(choices)}") from None


def unsigned(option: str, value: object, lowest: int = 0, bits: int = 64) -> int:
    if not isinstance(value, Integral) or not lowest <= int(value) < 2**bits:
        raise InvalidRequest(
            f"{option} is {value!r}; it must be an integer from {lowest} to {2**bits - 1}"
        )
    return int(value)
