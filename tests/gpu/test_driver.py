"""The calls to NVIDIA's driver, with its real bindings' constants and a stand-in for its work."""

import ctypes
import gc
import inspect
import mmap
import subprocess
import sys

import pytest
import torch
from cuda.bindings import driver as bindings

from embank_server.cli import main
from embank_server.engine.devices.choice import device_names
from embank_server.engine.devices.cuda import driver as cuda_driver
from embank_server.engine.devices.cuda.runtime import CudaRuntime
from embank_server.engine.devices.device import DeviceError


class Driver:
    def __init__(self):
        self.gpus, self.error, self.blocks = 1, 0, {}
        self.pieces_before_error = 0

    def __getattr__(self, name):
        assert not name.startswith("cu"), f"the stand-in lacks {name}"
        return getattr(bindings, name)

    def cuInit(self, flags):
        return (bindings.CUresult(self.error),)

    def cuDeviceGetCount(self):
        return bindings.CUresult(0), self.gpus

    def cuMemHostRegister(self, address, size_bytes, flags):
        assert flags & bindings.CU_MEMHOSTREGISTER_DEVICEMAP, "kernels could not read it"
        assert address % mmap.PAGESIZE == 0, "two pieces cannot share a page"
        if self.error and len(self.blocks) >= self.pieces_before_error:
            return (bindings.CUresult(self.error),)
        self.blocks[address] = size_bytes
        return (bindings.CUresult(0),)

    def cuMemHostUnregister(self, address):
        ctypes.string_at(address, self.blocks.pop(address))  # It must still be mapped.
        return (bindings.CUresult(0),)


@pytest.fixture
def driver(monkeypatch):
    driver = Driver()
    monkeypatch.setattr(cuda_driver, "_driver", lambda: driver)
    yield driver
    gc.collect()
    cuda_driver.free_unused()


@pytest.mark.parametrize("name", [name for name in vars(Driver) if name.startswith("cu")])
def test_the_stand_in_takes_the_arguments_of_the_real_call(name):
    ours, real = (inspect.signature(getattr(each, name)) for each in (Driver(), bindings))
    assert len(ours.parameters) == len(real.parameters)


def test_pinned_memory_has_its_exact_size_and_lasts_as_long_as_any_view(driver):
    view = torch.from_numpy(cuda_driver.pin(3000))[1000:].numpy()[1000:]
    view[:] = 7
    cuda_driver.free_unused()
    assert [ctypes.string_at(*each) for each in driver.blocks.items()] == [
        bytes(2000) + b"\7" * 1000
    ]
    del view
    assert driver.blocks, "the thread that drops the last view must not wait for the GPU"
    cuda_driver.free_unused()
    assert not driver.blocks


def test_a_table_is_pinned_in_pieces_and_a_failure_gives_them_back(driver, monkeypatch):
    monkeypatch.setattr(cuda_driver, "PIECE_BYTES", piece := mmap.PAGESIZE)
    for in_pieces, sizes in (True, [piece, piece, 8]), (False, [2 * piece + 8]):
        memory = cuda_driver.pin(2 * piece + 8, in_pieces)
        assert driver.blocks == {memory.ctypes.data + n * piece: s for n, s in enumerate(sizes)}
        del memory
        cuda_driver.free_unused()
    driver.error, driver.pieces_before_error = 2, 2
    with pytest.raises(MemoryError):
        cuda_driver.pin(3 * piece, in_pieces=True)
    assert len(driver.blocks) == 2
    cuda_driver.free_unused()
    assert not driver.blocks


@pytest.mark.parametrize(
    ("error", "raised", "cause"),
    [(2, MemoryError, "no room to pin 3,000 bytes"), (201, RuntimeError, "INVALID_CONTEXT")],
)
def test_a_failure_to_pin_names_its_cause(driver, error, raised, cause):
    driver.error = error
    with pytest.raises(raised, match=cause):
        cuda_driver.pin(3000)


@pytest.mark.parametrize(
    ("error", "option", "workers", "names"),
    [
        (0, "auto", None, "cuda:0"),
        (0, "auto", 3, "cuda:0 cuda:1 cuda:0"),
        (0, "cuda:1,cuda:00", None, "cuda:1 cuda:0"),
        (0, "cuda", 2, "cuda:0 cuda:0"),
        (100, "auto", None, "cpu"),  # No device.
        (34, "auto", None, "cpu"),  # The toolkit's stub in the place of a driver.
        (802, "cpu", None, "cpu"),
    ],
)
def test_workers_are_dealt_out_over_the_gpus(driver, error, option, workers, names):
    driver.gpus, driver.error = 2, error
    assert device_names(option, workers) == names.split()


def test_a_server_without_torch_keeps_to_the_cpu(driver, monkeypatch):
    driver.gpus = 2
    monkeypatch.setitem(sys.modules, "torch", None)
    assert device_names("auto", None) == ["cpu"]
    with pytest.raises(ValueError, match="a GPU needs torch"):
        device_names("cuda:0", None)


@pytest.mark.parametrize("error", [802, 803, 999])
def test_a_broken_driver_is_no_reason_to_use_the_cpu(driver, error, tmp_path, capsys):
    driver.error = error
    with pytest.raises(SystemExit, match="1"):
        main(["serve", str(tmp_path)])
    [line] = capsys.readouterr().err.splitlines()
    assert f"{bindings.CUresult(error).name} ({error}); repair it, or pass --device cpu" in line


@pytest.mark.parametrize(
    ("error", "index", "available", "capability", "cause"),
    [
        (100, 0, False, None, "no NVIDIA GPU is visible"),
        (0, 1, True, (9, 0), "the last visible GPU is cuda:0"),
        (0, 0, False, None, "torch .* cannot use it"),
        (0, 0, True, (7, 5), "compute capability 7.5"),
    ],
)
def test_a_gpu_that_cannot_serve_is_refused_with_the_cause(
    driver, monkeypatch, error, index, available, capability, cause
):
    driver.error = error
    monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
    with pytest.raises(DeviceError, match=f"cuda:{index}: .*{cause}.*--device cpu"):
        CudaRuntime(index)


def test_counting_gpus_does_not_import_torch():
    program = (
        "import sys; from embank_server.engine.devices.cuda.driver import gpu_count; gpu_count();"
        "print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
