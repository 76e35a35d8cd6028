"""Processes that form a gloo group over loopback, and run the functions that they are given."""

import contextlib
import multiprocessing
import os
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from datetime import timedelta

TIMEOUT_S = 200


def _join(rank, size, meeting_file):
    import torch

    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "LOCAL_WORLD_SIZE": str(size)}
    torch.set_num_threads(1)
    torch.distributed.init_process_group(
        "gloo", meeting_file.as_uri(), timedelta(seconds=TIMEOUT_S), size, rank
    )
    return os.getpid()


@contextlib.contextmanager
def start_ranks(folder, size=2):
    """Yields `run(function, *arguments)`, which returns the result of each rank, or of as many of
    the first as are `survivors`."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torchrec"])  # Slow, so it is imported once.
    pools = [ProcessPoolExecutor(1, context) for _ in range(size)]
    failed = False

    def results(futures):
        nonlocal failed
        assert not failed, "the ranks are out of step since an earlier failure"
        failed = True
        done, _ = wait(futures, TIMEOUT_S, FIRST_EXCEPTION)
        for future in done:
            future.result()
        values = [future.result(0) for future in futures]
        failed = False
        return values

    pids = results([pool.submit(_join, n, size, folder / "ranks") for n, pool in enumerate(pools)])
    try:
        yield lambda *call, survivors=size: results(
            [each.submit(*call) for each in pools][:survivors]
        )
    finally:
        for child in multiprocessing.active_children():
            if failed and child.pid in pids:  # One may be waiting for the other.
                child.kill()
        for pool in pools:
            pool.shutdown(cancel_futures=True)
