import pytest

from embank_server.engine.devices.cuda import device as cuda
from harness.gpu.runtimes import SmallRuntime


@pytest.fixture(scope="session", autouse=True)
def small_gpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda, "CudaRuntime", SmallRuntime)
        yield
