"""`embank-server` on a `SmallRuntime`. Its context breaks once the file $BREAK_GPU exists, and its
streams hang for as long as $HANG_GPU does."""

import contextlib
import os
import time
from pathlib import Path

from harness.gpu.target import ON_GPU

if not ON_GPU:
    import harness.gpu.interpreter  # noqa: F401

from embank_server.cli import main
from embank_server.engine.devices.cuda import device as cuda
from harness.gpu.runtimes import SmallRuntime


class BreakableRuntime(SmallRuntime):
    def enter(self):
        super().enter()
        self._break_if_asked()

    @contextlib.contextmanager
    def use(self, stream):
        with super().use(stream):
            self._break_if_asked()
            yield

    def _break_if_asked(self):
        if "BREAK_GPU" in os.environ and Path(os.environ["BREAK_GPU"]).exists():
            self.break_context()

    def wait(self, stream, event):
        while "HANG_GPU" in os.environ and Path(os.environ["HANG_GPU"]).exists():
            time.sleep(0.01)
        super().wait(stream, event)


# On import, so that spawned workers get it too.
cuda.CudaRuntime = BreakableRuntime

if __name__ == "__main__":
    main()
