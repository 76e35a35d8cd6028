"""What the demo prints."""

import contextlib
import time
from collections.abc import Iterator

import numpy as np
from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from examples.movielens.data import HELD_OUT, MovieLens
from examples.movielens.quality import TOP, overlap, recall_and_ndcg

console = Console(markup=False, highlight=False, emoji=False)


@contextlib.contextmanager
def step(description: str) -> Iterator[None]:
    started = time.perf_counter()
    with console.status(Text(description)):
        yield
    console.print(Text.assemble(description, (f"  {time.perf_counter() - started:.1f} s", "dim")))


def heading(text: str) -> None:
    console.print(f"\n{text}", style="bold")


def note(text: str) -> None:
    console.print(text, style="dim", width=80)


def command(text: str) -> None:
    console.print(f"  {text}", style="cyan", soft_wrap=True)


def movies(data: MovieLens, shown: np.ndarray, starred: np.ndarray) -> None:
    table = Table.grid(padding=(0, 1))
    table.add_column(min_width=1, style="green")
    table.add_column(width=54)
    table.add_column(max_width=23, no_wrap=True, style="dim")
    for movie in shown:
        genres = ", ".join(data.genre_names[genre] for genre in data.genres[movie][:2])
        table.add_row("*" if movie in starred else "", data.titles[movie], genres)
    console.print(table)


def formats(
    data: MovieLens, tops: dict[str, np.ndarray], sizes: dict[str, int], popular: np.ndarray
) -> None:
    table = _comparison("format", data, tops, sizes)
    table.add_row("most popular", "", *_quality(data, popular), style="dim")
    console.print(Padding(table, (0, 1), expand=False))
    recall, _ = recall_and_ndcg(data, tops["fp32"])
    note(
        f"The last {HELD_OUT} ratings of each of {len(recall)} users were held out, and ranked "
        "among all the movies outside that user's history. Recall has a standard error of "
        f"{recall.std() / len(recall) ** 0.5:.3f}. Bytes include the index of movie ids."
    )


def replies(data: MovieLens, tops: dict[str, np.ndarray], sizes: dict[str, int]) -> None:
    console.print(Padding(_comparison("reply", data, tops, sizes), (0, 1), expand=False))


def _comparison(
    what: str, data: MovieLens, tops: dict[str, np.ndarray], sizes: dict[str, int]
) -> Table:
    table = Table(what, box=box.SIMPLE_HEAD, show_edge=False)
    for title in "bytes", f"recall@{TOP}", f"NDCG@{TOP}", f"top {TOP} kept from fp32":
        table.add_column(title, justify="right")
    for name, its_tops in tops.items():
        kept = overlap(tops["fp32"], its_tops).mean()
        table.add_row(name, f"{sizes[name]:,}", *_quality(data, its_tops), f"{kept:.1%}")
    return table


def _quality(data: MovieLens, tops: np.ndarray) -> list[str]:
    return [f"{measure.mean():.3f}" for measure in recall_and_ndcg(data, tops)]
