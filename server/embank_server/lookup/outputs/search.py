"""The best rows of a whole table. A plan only checks the options: `search/` does the work."""

from embank_server.engine.tables.catalog import TableShape
from embank_server.lookup.features import Feature
from embank_server.lookup.outputs.scores import Scores

MAX_TOP_K = 10_000


class Search(Scores):
    @staticmethod
    def problem(feature: Feature, shape: TableShape) -> str | None:
        if feature.missing != "error" or feature.report_missing:
            option = "report_missing" if feature.report_missing else f"missing {feature.missing}"
            return f"{option} does not apply to output search, whose ids need not be in the table"
        if feature.top_k is None:
            return "output search needs top_k"
        if feature.top_k > MAX_TOP_K:
            return f"top_k is {feature.top_k:,}, over the limit of {MAX_TOP_K:,} for a search"
        return Scores.problem(feature, shape)
