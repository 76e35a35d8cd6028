"""Branches and loops in `@vectorized` functions. A Python `if` or `for` runs at compile time."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from embank_kernels.cpu.vectors.values import Value

Result = TypeVar("Result", Value, list[Value], None)


def branch(condition: Value, then: Callable[[], Result], otherwise: Callable[[], Result]) -> Result:
    """Runs only one side, unlike `Value.where`."""
    return switch(condition, {1: then, 0: otherwise})


def switch(selector: Value, cases: Mapping[int, Callable[[], Result]]) -> Result:
    """Runs the case that the selector names. It must name one."""
    builder = selector.builder
    blocks = [builder.append_basic_block() for _ in cases]
    after = builder.append_basic_block()
    jump = builder.switch(selector.llvm, blocks[-1])
    for number, block in zip(cases, blocks[:-1], strict=False):
        jump.add_case(number, block)
    outcomes: list[tuple[Any, Any]] = []
    for block, case in zip(blocks, cases.values(), strict=True):
        builder.position_at_end(block)
        outcomes.append((case(), builder.block))
        builder.branch(after)
    builder.position_at_end(after)
    return _merge(outcomes)  # type: ignore[no-any-return]


def loop(
    start: Value | int,
    end: Value,
    state: list[Value],
    step: Callable[[Value, list[Value]], list[Value]],
) -> list[Value]:
    """for i in range(start, end): state = step(i, state)"""
    builder = end.builder
    if isinstance(start, int):
        start = end.constant(end.element, start)
    before = builder.block
    check, body, after = (builder.append_basic_block() for _ in range(3))
    builder.branch(check)
    builder.position_at_end(check)
    i, *current = _merge([([start, *state], before)])
    builder.cbranch((i < end).llvm, body, after)
    builder.position_at_end(body)
    for carried, updated in zip([i, *current], [i + 1, *step(i, current)], strict=True):
        carried.llvm.add_incoming(updated.llvm, builder.block)
    builder.branch(check)
    builder.position_at_end(after)
    return list(current)


def _merge(outcomes: list[tuple[Any, Any]]) -> Any:
    """Takes what each way into the current block computed, with the block that it comes from."""
    first = outcomes[0][0]
    if first is None:
        return None
    if isinstance(first, list):
        return [_merge([(each[n], block) for each, block in outcomes]) for n in range(len(first))]
    merged = first.builder.phi(first.llvm.type)
    for value, block in outcomes:
        merged.add_incoming(value.llvm, block)
    return Value(first.builder, merged)
