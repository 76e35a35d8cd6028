"""Fits embeddings, publishes them, starts a server and retrieves movies through it."""

import contextlib
import os
import shlex
import signal
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import click
import numpy as np

from embank import Client
from embank_server import Table, publish
from examples.movielens import model, ranking, report
from examples.movielens.data import MovieLens, load
from examples.movielens.quality import TOP, unseen
from examples.movielens.server import serving

# One server holds the model four times, told apart by the prefix of the tables' names.
PREFIXES = {"fp32": "fp32/", "uint8": "", "fp8_e4m3": "fp8_e4m3/", "uint4": "uint4/"}
REPLY_DTYPES = "fp32", "fp16", "uint8", "fp8_e4m3", "fp8_e5m2"


@click.command(help=__doc__)
@click.option("--user", type=click.IntRange(1, 671), default=10, help="Whom to rank movies for.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=50051,
    show_default=True,
    help="Where to keep serving, on a terminal. A free port is used if this one is taken.",
)
def main(user: int, port: int) -> None:
    for ending in signal.SIGTERM, signal.SIGHUP:  # The server and the store go with the demo.
        signal.signal(ending, signal.default_int_handler)
    keep_serving = sys.stdout.isatty()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="embank-demo-")))
        store, log = folder / "store", folder / "server.log"
        with report.step("Load MovieLens, by GroupLens Research"):
            data = load()
        with report.step(f"Fit embeddings of dim {model.DIM} for {len(data.titles):,} movies"):
            embeddings = model.fit(data)
        with report.step(f"Publish them as {', '.join(PREFIXES)}"):
            publish(store, tables(data, embeddings))
        with report.step("Start the server, which compiles its kernels on the first run"):
            process, address, metrics_url = stack.enter_context(
                serving(store, port if keep_serving else 0, log)
            )
        with Client(address, timeout_s=60) as client:
            sizes = {name: table.size_bytes for name, table in client.tables().items()}
            recommend(client, data, user)
            compare_formats(client, data, sizes)
            compare_replies(client, data)
        if keep_serving:
            with contextlib.suppress(KeyboardInterrupt):
                suggest_commands(address, metrics_url)
                if process.wait():
                    raise click.ClickException(f"the server ended:\n{log.read_text()}")


def tables(data: MovieLens, embeddings: dict[str, np.ndarray]) -> dict[str, Table]:
    keys = {"movies": data.movie_ids, "candidates": data.movie_ids, "genres": None}
    embeddings = embeddings | {"candidates": model.candidates(data, embeddings)}
    return {
        prefix + name: Table(rows, keys=keys[name], format=format)
        for format, prefix in PREFIXES.items()
        for name, rows in embeddings.items()
    }


def recommend(client: Client, data: MovieLens, user: int) -> None:
    history, held_out = data.histories[user], data.held_out[user]
    started = time.perf_counter()
    [ranked] = ranking.retrieve(client, data, [user])
    elapsed_ms = (time.perf_counter() - started) * 1000

    report.heading(f"User {user} last rated")
    report.movies(data, history[:-6:-1], held_out)
    report.heading(f"Next for user {user}, from all {len(data.titles):,} movies")
    report.movies(data, ranked, held_out)
    report.note(
        f"One gRPC call pooled the history, searched the table and returned the best {TOP}, in "
        f"{elapsed_ms:.1f} ms. A * marks a movie that the user went on to rate."
    )


def compare_formats(client: Client, data: MovieLens, table_sizes: dict[str, int]) -> None:
    tops, sizes, movies = {}, {}, unseen(data)
    for format, prefix in PREFIXES.items():
        tops[format] = ranking.retrieve(client, data, [*movies], prefix)
        sizes[format] = table_sizes[f"{prefix}movies"] + table_sizes[f"{prefix}candidates"]
    popular = np.stack([own[:TOP] for own in movies.values()])
    report.heading("Size and ranking quality, measured through the server")
    report.formats(data, tops, sizes, popular)


def compare_replies(client: Client, data: MovieLens) -> None:
    tops, sizes = {}, {}
    for dtype in REPLY_DTYPES:
        tops[dtype], sizes[dtype] = ranking.rank_in_caller(client, data, dtype)
    report.heading("The same from fp32 tables, ranked by the caller from replies of each dtype")
    report.replies(data, tops, sizes)


def suggest_commands(address: str, metrics_url: str) -> None:
    embank = shlex.quote(os.path.relpath(Path(sysconfig.get_path("scripts")) / "embank"))
    report.heading(f"Serving on {address}. In another terminal, try")
    report.command(f"{embank} tables {address}")
    report.command(f"{embank} lookup {address} movies 1 260  # Toy Story and Star Wars")
    report.command(f"{embank} search {address} movies --query-id 260 --metric cosine")
    report.command(f"curl {metrics_url}")
    report.note("Ctrl-C stops the server.")


if __name__ == "__main__":
    main()
