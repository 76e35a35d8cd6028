"""`embank-server` on a STUB of a GPU, whose driver returns at once from every call.

Its answers are garbage. All of the host's work is done but the driver's own.
"""

import numba
import torch

from embank_server.cli import main
from embank_server.engine.devices.cuda import device as cuda
from harness.gpu import driver
from harness.gpu.runtimes import HostRuntime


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


@numba.cfunc("int32()")
def succeed():
    return 0


cuda.CudaRuntime = StubRuntime
driver.install(stub := driver.StandIn())
for name in stub.functions.hints:
    setattr(stub.functions, name, succeed.address)

if __name__ == "__main__":
    main()
