"""Table cells that hold one of Embank's kernel times against another time and a target."""

from benchmarks.measure import Figure, verdict

RATIO_HEADER = "Embank, us", "beside", "its us", "ratio", "target", "verdict"


def faster(ours: Figure, peer: str, theirs: Figure, least: float) -> list[object]:
    ratio = theirs.median / ours.median
    return [ours, peer, theirs, f"{ratio:.2f}x the speed", f"{least}x", verdict(ratio >= least)]


def within(ours: Figure, peer: str, theirs: Figure, most: float | None = None) -> list[object]:
    ratio = ours.median / theirs.median
    target = ("", "") if most is None else (f"{most}x", verdict(ratio <= most))
    return [ours, peer, theirs, f"{ratio:.2f}x the time", *target]
