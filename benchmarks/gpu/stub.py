"""`embank-server` on a STUB of a GPU, whose copies and kernels take no time and do nothing.

Its answers are garbage. All of the host's work is done, down to Triton's Python for each launch,
but for the calls into the driver. Importing this sets the stub up.
"""

import torch

from embank_kernels import gpu
from embank_kernels.gpu import prebuilt
from embank_server.cli import main
from embank_server.engine.devices.cuda import device as cuda
from tests.gpu.runtimes import HostRuntime


class StubRuntime(HostRuntime):
    total_bytes = 80 << 30

    def copy(self, target, source):
        pass

    def allocate(self, size_bytes):
        return torch.empty(size_bytes, dtype=torch.uint8)

    def memory(self):
        return self.total_bytes, self.total_bytes

    def used_bytes(self):
        return 0


cuda.CudaRuntime = StubRuntime
gpu.warm_up = lambda: None  # Only the few kernels that are launched get compiled.
prebuilt.pretend_gpu(90)

if __name__ == "__main__":
    main()
