"""One call of an op: a list of commands, and a report in pinned memory of what its kernels found.

Kernels are safe on any data, so a call launches them all and waits once, at the end. A report only
says that the data is bad. The op then takes its time to find the cause.

While a CUDA graph is being captured, nothing can wait. The call's report and uploads then get
memory that lasts as long as the process, where `check_graphs` looks after a replay.
"""

import array
import ctypes
import threading
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray

from embank_kernels.gpu.indexing import Fields, int64s
from embank_kernels.gpu.launching import commands, driver
from embank_kernels.gpu.launching.commands import Kind
from embank_kernels.gpu.launching.jit import Kernel, device_function
from embank_kernels.records import Record, Span


class Report(Record):
    is_bad: bool
    total: int  # The size of a result, where only the data can tell it.


REPORT = Fields(Report)

_COPY = Kind.COPY.value, commands.COPY_WORDS
_WAIT = Kind.SPIN.value, commands.WAIT_WORDS, 0
_NO_SCRATCH = (0,) * len(commands.SCRATCH_PARAMETERS)
_GRAPH_WORDS = 1 << 19


def _report_in(words: NDArray[np.int64]) -> Report:
    return Span(words.view(Report.dtype), Report)[0]


def _word(argument: torch.Tensor | int) -> int:
    return argument.data_ptr() if isinstance(argument, torch.Tensor) else argument


class _GraphMemory:
    """Pinned memory for captured calls. It cannot be pinned during a capture, so the calls that
    warm a graph up set it aside."""

    def __init__(self) -> None:
        self.free: NDArray[np.int64] = np.empty(0, np.int64)
        self.reports: list[tuple[Report, str]] = []
        self._taken: list[NDArray[np.int64]] = []
        self._taking = threading.Lock()

    def take(self, words: int) -> NDArray[np.int64]:
        with self._taking:
            if words > len(self.free):
                raise RuntimeError(
                    "an op has no pinned memory for this CUDA graph; run the graph's ops once "
                    "before capturing them, or capture fewer in one graph"
                )
            taken, self.free = self.free[:words], self.free[words:]
            self._taken.append(taken)
        return taken


_graphs = _GraphMemory()
_thread = threading.local()


class Call:
    """Collects commands for the current stream of the current device.

    Nothing runs before `run` or `wait`, so a torch op in between would overtake the commands.
    """

    def __init__(self, beside: torch.Tensor) -> None:
        self._driver = own = driver.current()
        self._beside, self._device = beside, own.device()
        self._commands: list[int] = []
        self._memory: list[object] = []  # Torch would give it to the next tensor.
        self._report: Report | None = None
        self._fault = ""
        self.is_captured = own.is_capturing()
        if len(_graphs.free) < _GRAPH_WORDS // 2 and not self.is_captured:
            _graphs.free = own.pin(_GRAPH_WORDS)

    def launch(
        self, kernel: Kernel, programs: int, *given: torch.Tensor | int, variant: Hashable = None
    ) -> None:
        binary = self._driver.binary(self._device, kernel, variant)
        words = [each if type(each) is int else _word(each) for each in given]
        command = [*binary.as_words, programs, *words, *_NO_SCRATCH]
        assert len(command) == binary.words, "the kernel takes other parameters"
        self._commands += command
        self._memory.append(given)

    def scratch(self, words: int) -> int:
        """The address of int64s on the device, for this call's kernels alone."""
        memory = self._beside.new_empty(words, dtype=torch.int64)
        self._memory.append(memory)
        return memory.data_ptr()

    def upload(self, source: NDArray[Any], target: int | None = None) -> int:
        """Copies a small array of one axis to `target` or to scratch, and returns the address."""
        size_bytes, words = source.nbytes, -(-source.nbytes // 8)
        if target is None:
            target = self.scratch(words)
        if self.is_captured:
            kept = _graphs.take(words).view(np.uint8)[:size_bytes]
            kept[:] = source.view(np.uint8)
            source = kept
        # The driver has read pageable memory by the time that it returns.
        self._commands += *_COPY, target, source.ctypes.data, size_bytes
        self._memory.append(source)
        return target

    def report(self, fault: str) -> int:
        """The address of a cleared report. `fault` says what is wrong if a kernel marks it."""
        if self.is_captured:
            report = _report_in(_graphs.take(REPORT.words))
            _graphs.reports.append((report, fault))
        elif hasattr(_thread, "report"):
            report = _thread.report
        else:
            report = _thread.report = _report_in(self._driver.pin(REPORT.words))
        report.is_bad = False
        self._report, self._fault = report, fault
        return ctypes.addressof(report)  # type: ignore[arg-type]

    def run(self) -> None:
        """Queues the commands so far."""
        own, words, self._commands = self._driver, array.array("q", self._commands), []
        (first, count), stream = words.buffer_info(), own.stream(self._device)
        if status := commands.run_commands(own.functions, first, first + 8 * count, stream):
            raise own.error(status)

    def check(self, refuse: Callable[[], object]) -> None:
        """Runs the commands and waits. If the report is bad, `refuse` raises with the cause."""
        if self.is_captured:
            self.run()
            return
        self.wait()
        if self._report is not None and self._report.is_bad:
            refuse()
            raise ValueError(self._fault)  # Another stream has changed the data since.

    def wait(self) -> None:
        self._commands += _WAIT
        self.run()

    def total(self, given: int | None, refuse: Callable[[], object]) -> int:
        """The size of the result: the `given` one in a graph, and otherwise the reported one."""
        if not self.is_captured:
            self.check(refuse)
            assert self._report is not None
            return self._report.total
        if given is None or given < 0:
            raise ValueError("a CUDA graph cannot tell the size of the result; pass total_length")
        return given


def check_graphs() -> None:
    """Waits for the current stream, and raises if a graph has met bad data since the last call."""
    if not _graphs.reports:
        return
    Call(torch.empty(0)).wait()
    bad = [(report, fault) for report, fault in _graphs.reports if report.is_bad]
    for report, _ in bad:
        report.is_bad = False
    if bad:
        faults = "; ".join(dict.fromkeys(fault for _, fault in bad))
        raise ValueError(f"in a CUDA graph, {faults}; call the op outside the graph for details")


@device_function
def mark(report: tl.tensor, is_bad: tl.tensor) -> None:
    """Marks the report if any of a block `is_bad`. All writers agree, so none need be atomic."""
    flag = tl.broadcast_to(int64s(report) + REPORT.is_bad, is_bad.shape)
    tl.store(flag, tl.full(is_bad.shape, 1, tl.int64), is_bad)
