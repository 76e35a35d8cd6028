"""A feature of a schema, and the record that kernels know it by."""

from dataclasses import dataclass
from typing import Literal

from embank_kernels.backend import Keep, Metric, Side
from embank_server.engine.tables.catalog import TableShape
from embank_server.errors import quoted
from embank_server.lookup.records import Options, Padding, Policy

OutputName = Literal["sum", "mean", "max", "jagged", "padded", "scores", "search", "stored"]
Missing = Literal["error", "zero", "skip", "fallback"]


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
    within: str = ""
    partitions: tuple[int, int, int] | None = None  # Their count, the first and the end.
    metric: Metric | None = None
    top_k: int | None = None
    string_ids: bool = False
    real_table: str = ""
    real_within: str = ""

    @property
    def is_pooled(self) -> bool:
        return self.output in ("sum", "mean", "max")

    @property
    def is_scored(self) -> bool:
        return self.output in ("scores", "search")

    def options(self, shape: TableShape) -> Options:
        """Those that every output has. Its plan and its output add the rest."""
        padding = Padding.LEFT_OUT if self.is_pooled else Padding.ZEROS
        return Options(
            table=shape.position,
            format=shape.format.number,
            dim=shape.dim,
            stride=shape.format.stride(shape.dim),
            dense_rows=shape.dense_rows,
            is_shared=self.shared,
            is_weighted=self.weighted,
            missing=Policy[self.missing.upper()],
            fallback_id=self.fallback_id or 0,
            padding=Padding.UNSET if self.padding_id is None else padding,
            padding_id=self.padding_id or 0,
            max_length=self.max_length or 0,
            keeps_last=self.keep == "last",
            reports_missing=self.report_missing,
        )

    def problem(self, shape: TableShape) -> str | None:
        """What is wrong with the options that every output has."""
        if self.string_ids and not shape.takes_strings:
            return f"table {quoted(self.table)} has integer ids, and these are strings"
        if self.max_length == 0:
            return "max_length is 0, and must be at least 1"
        if self.keep and not self.max_length:
            return f"keep {self.keep} needs max_length"
        if self.missing == "fallback" and self.fallback_id is None:
            return "missing fallback needs fallback_id"
        if self.missing != "fallback" and self.fallback_id is not None:
            return f"fallback_id {self.fallback_id} does not apply to missing {self.missing}"
        if self.output != "search" and (self.within or self.partitions):
            option = "within" if self.within else "partitions"
            return f"{option} applies to output search, not to {self.output}"
        if self.real_within and not self.within:
            return "real_within needs within"
        if not self.is_scored and (self.metric or self.top_k is not None):
            option = "metric" if self.metric else "top_k"
            return f"{option} applies to output scores, not to {self.output}"
        return None
