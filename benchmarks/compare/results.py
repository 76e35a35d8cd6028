"""What a comparison measured, and its JSON form."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from benchmarks.compare.h2load import IN_FLIGHT
from benchmarks.measure import Figure
from benchmarks.serving.load import CALLERS, Turn

CONTENDERS = {
    "embank": "Embank",
    "one": "Embank, 1 thread",
    "keyed": "Embank, keyed",
    "grpcio": "Embank, grpcio",
    "baseline": "Embank, baseline",
    "triton": "Triton + FBGEMM",
    "threaded": "grpcio + FBGEMM",
    "redis": "Redis",
}
PEERS = ("triton", "threaded", "redis")
MODES = ("unary", "stream", "bundled")
LOADS = ("uniform", "zipf", "saturated", "open")


class Case(NamedTuple):
    workload: str
    load: str
    mode: str
    contender: str


@dataclass
class Results:
    machine: str
    versions: dict[str, str]
    turns: dict[Case, list[Turn]] = field(default_factory=dict)
    memory_mib: dict[str, dict[str, float]] = field(default_factory=dict)  # Workload, contender.
    # By workload and mode.
    open_requests_per_s: dict[str, dict[str, float]] = field(default_factory=dict)

    def figure(self, case: Case, measure: str) -> Figure:
        return Figure([getattr(turn, measure) for turn in self.turns[case]])

    def describe(self, workload: str, load: str) -> str:
        if load == "open":
            rates = (
                f"{rate:,.0f} {mode}" for mode, rate in self.open_requests_per_s[workload].items()
            )
            return f"open loop at {' or '.join(rates)} requests a second"
        if load == "saturated":
            return f"h2load with {IN_FLIGHT} requests in flight"
        return f"{CALLERS} callers" + (", Zipf ids" if load == "zipf" else "")

    def groups(self) -> dict[tuple[str, str], list[Case]]:
        """The cases by workload and load."""
        groups: dict[tuple[str, str], list[Case]] = {}
        for case in self.turns:
            groups.setdefault((case.workload, case.load), []).append(case)
        return groups

    def save(self, path: Path) -> None:
        cases = [
            case._asdict()
            | {name: [round(getattr(turn, name), 1) for turn in turns] for name in Turn._fields}
            for case, turns in self.turns.items()
        ]
        path.write_text(json.dumps(vars(self) | {"turns": cases}, indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> Self:
        fields = json.loads(path.read_text())
        turns = {
            Case(*(case[name] for name in Case._fields)): list(
                map(Turn, *(case[name] for name in Turn._fields))
            )
            for case in fields["turns"]
        }
        return cls(**fields | {"turns": turns})
