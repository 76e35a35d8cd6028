"""A feature of a schema, and the row of numbers that kernels know it by."""

from dataclasses import dataclass
from typing import Literal

from embank_kernels.backend import Keep, Metric, Side

OutputName = Literal["sum", "mean", "max", "jagged", "padded", "scores", "stored"]
Missing = Literal["error", "zero", "skip", "fallback"]

# The columns of `Plan.options`, which has a row for each feature.
TABLE, SHARED, WEIGHTED, POLICY, FALLBACK_ID, MAX_LENGTH, KEEP_LAST = range(7)
PADDING, PADDING_ID, REPORT_MISSING, TOP_K, OPTION_COLUMNS = range(7, 12)
NO_PADDING, LEFT_OUT, AS_ZEROS = range(3)
POLICIES: list[Missing] = ["error", "zero", "skip", "fallback"]
ERROR, ZERO, SKIP, FALLBACK = range(4)


@dataclass(frozen=True)
class Feature:
    """See Feature in lookup.proto. An option that was not set is None."""

    name: str
    table: str
    output: OutputName
    weighted: bool
    shared: bool
    missing: Missing
    fallback_id: int | None
    max_length: int | None
    keep: Keep | None
    side: Side | None
    quantized: bool
    padding_id: int | None = None
    report_missing: bool = False
    metric: Metric | None = None
    top_k: int | None = None

    def options(self, table_position: int) -> tuple[int, ...]:
        padding = AS_ZEROS if self.output in ("jagged", "padded", "stored") else LEFT_OUT
        return (
            table_position,
            self.shared,
            self.weighted,
            POLICIES.index(self.missing),
            self.fallback_id or 0,
            self.max_length or 0,
            self.keep == "last",
            NO_PADDING if self.padding_id is None else padding,
            self.padding_id or 0,
            self.report_missing,
            self.top_k or 0,
        )

    def problem(self) -> str | None:
        """What is wrong with the options that every output has."""
        if self.max_length == 0:
            return "max_length is 0, and must be at least 1"
        if self.keep and not self.max_length:
            return f"keep {self.keep} needs max_length"
        if self.missing == "fallback" and self.fallback_id is None:
            return "missing fallback needs fallback_id"
        if self.missing != "fallback" and self.fallback_id is not None:
            return f"fallback_id {self.fallback_id} does not apply to missing {self.missing}"
        if self.output != "scores" and (self.metric or self.top_k is not None):
            option = "metric" if self.metric else "top_k"
            return f"{option} applies to output scores, not to {self.output}"
        return None
