"""A worker gives back the memory that a burst has left."""

import subprocess
import sys

from harness.meters import heap_mib
from harness.servers import wait_until

BURST = """
from embank_server.processes.heap import keep_freed_memory_briefly
keep_freed_memory_briefly(1 << 30)
buffers = [b"x" * (1 << 20) for _ in range(256)]
del buffers[:-1]  # The last one pins the end of the heap.
print(flush=True)
input()
"""


def test_gaps_between_buffers_in_use_go_back_to_the_system():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", BURST], **pipes) as child:
        child.stdout.readline()
        wait_until(lambda: heap_mib(child.pid) < 128)
        child.communicate(b"\n")
