"""Draws a comparison: `python -m benchmarks.compare.chart compare.json compare.svg` (or .png)."""

import sys
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.figure import SubFigure

from benchmarks.compare.results import CONTENDERS, LOADS, MODES, PEERS, Case, Results
from benchmarks.measure import Figure

COLOURS = {"embank": "#0b6bcb", "one": "#7fb4ea", "keyed": "#7fb4ea", "grpcio": "#7fb4ea"}
PEER_COLOUR, LOSS_COLOUR, INK, FAINT_INK = "#9aa4b1", "#e8904f", "#1f2328", "#656d76"
STYLE = {"font.size": 9, "text.color": INK, "svg.hashsalt": "compare"}

# The heading of each panel, and what its values are divided by.
MEASURES = {
    "server_cpu_us": ("server CPU a request, µs ↓", 1),
    "requests_per_s": ("requests a second ↑", 1),
    "p50_us": ("p50 latency, ms ↓", 1000),
    "p99_us": ("p99 latency, ms ↓", 1000),
}
CLOSED_LOOP = ("server_cpu_us", "requests_per_s", "p99_us")
OPEN_LOOP = ("server_cpu_us", "p50_us", "p99_us")
CAPTIONS = {
    "single": "26 features, 1 sample",
    "rank": "26 features, 128 samples, 5 ids a bag",
    "history": "4 features, 16 samples, padded to 200 ids",
}
MODE_GAP = 0.6  # In bars, like the next.
HEADING_HEIGHT = 3.4


def draw(source: Path, picture: Path) -> None:
    results = Results.load(source)
    for case in list(results.turns):
        if case.load == "zipf" or case.contender == "baseline":
            del results.turns[case]
    groups = list(results.groups().values())
    if not groups:
        return
    groups.sort(key=lambda cases: LOADS.index(cases[0].load))
    heights = [_positions(cases)[-1] + 1 + HEADING_HEIGHT for cases in groups]
    with matplotlib.rc_context(STYLE):
        canvas = Canvas((10, 0.19 * sum(heights) + 0.5))
        *bands, foot = canvas.subfigures(len(groups) + 1, 1, height_ratios=[*heights, 2.6])
        for band, cases, height in zip(bands, groups, heights, strict=True):
            _draw_band(band, results, cases, HEADING_HEIGHT / height)
        rounds = len(results.turns[groups[0][0]])
        note = (
            f"Median and range of {rounds} rounds on {results.machine}, shared with the client. "
            "Orange: a peer beats Embank in the same mode.\n"
            "Bundled: 16 requests in a message; "
            "stacked into one for Triton, pipelined for Redis. A pointed bar is cut short."
        )
        foot.text(0.015, 0.45, note, color=FAINT_INK, fontsize=8, va="center", linespacing=1.5)
        canvas.savefig(picture, dpi=110, metadata={"Date": None})


def _draw_band(band: SubFigure, results: Results, cases: Sequence[Case], heading: float) -> None:
    workload, load = cases[0][:2]
    caption = f"{CAPTIONS[workload]}, " if load == "uniform" else ""
    title = f"{workload}: {caption}{results.describe(workload, load)}"
    band.text(0.015, 1 - heading * 0.45, title, fontsize=11, weight="bold")
    margins = {"left": 0.21, "right": 0.99, "bottom": 0, "top": 1 - heading, "wspace": 0.08}
    panels = band.subplots(1, 3, sharey=True, gridspec_kw=margins)
    for panel, measure in zip(panels, OPEN_LOOP if load == "open" else CLOSED_LOOP, strict=True):
        _draw_panel(panel, results, cases, measure)
    positions, first = _positions(cases), panels[0]
    first.set_ylim(positions[-1] + 0.6, -0.6)
    first.set_yticks(positions, [CONTENDERS[case.contender] for case in cases], color=INK)
    for label, case in zip(first.get_yticklabels(), cases, strict=True):
        label.set_weight("bold" if case.contender == "embank" else "normal")
    modes = [case.mode for case in cases]
    for mode in (each for each in MODES if each in modes):
        place = first.get_yaxis_transform()
        row = positions[modes.index(mode)]
        first.text(-0.79, row, mode, transform=place, color=FAINT_INK, va="center_baseline")


def _draw_panel(panel: Axes, results: Results, cases: Sequence[Case], measure: str) -> None:
    title, unit = MEASURES[measure]
    figures = {
        case: Figure([value / unit for value in results.figure(case, measure).rounds])
        for case in cases
    }
    # One far longer bar would flatten all others, so it is cut short.
    *_, second, first = sorted([0.0, *(figure.median for figure in figures.values())])
    longest = 1.3 * second if first > 2.5 * second > 0 else 1.15 * first
    for position, (case, figure) in zip(_positions(cases), figures.items(), strict=True):
        lost = _beats_embank(case, figures, higher_wins=measure == "requests_per_s")
        colour = LOSS_COLOUR if lost else COLOURS.get(case.contender, PEER_COLOUR)
        if figure.median > longest:
            end, neck = longest, 0.96 * longest
            heights = [position + step for step in (-0.37, -0.37, 0, 0.37, 0.37)]
            panel.fill([0, neck, end, neck, 0], heights, color=colour, linewidth=0)
        else:
            end = min(max(figure.rounds), longest)
            panel.barh(position, figure.median, 0.74, color=colour)
            panel.plot([min(figure.rounds), end], [position] * 2, color=INK, linewidth=0.7)
        text = f"{figure.median:,.{0 if figure.median >= 10 else 1}f}"
        panel.text(end + 0.02 * longest, position, text, va="center_baseline", fontsize=8.5)
    panel.set_xlim(0, 1.22 * longest)
    panel.set_title(title, loc="left", fontsize=9, color=FAINT_INK, pad=3)
    panel.set_xticks([])
    panel.tick_params(length=0)
    panel.spines[["top", "right", "bottom"]].set_visible(False)
    panel.spines["left"].set_color(PEER_COLOUR)


def _beats_embank(case: Case, figures: dict[Case, Figure], higher_wins: bool) -> bool:
    ours = figures.get(case._replace(contender="embank"))
    if ours is None or case.contender not in PEERS:
        return False
    theirs = figures[case].median
    return theirs > ours.median if higher_wins else theirs < ours.median


def _positions(cases: Sequence[Case]) -> list[float]:
    modes = list(dict.fromkeys(case.mode for case in cases))
    return [row + MODE_GAP * modes.index(case.mode) for row, case in enumerate(cases)]


if __name__ == "__main__":
    draw(Path(sys.argv[1]), Path(sys.argv[2]))
