"""Kernels that are compiled when an image is built, on a machine without a GPU.

Triton's cache must be writable, which an image is not. So they are kept in a folder of the Python
installation, and copied into the cache of the process that needs them.
"""

import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

from embank_kernels.gpu.launching.jit import KERNELS, SERVED

FOLDER = Path(sys.prefix) / "share/embank/triton"


def pretend_gpu(arch: int) -> None:
    """From here on, kernels compile for this GPU, such as 90 for sm_90, and their launches do
    nothing."""
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
        launcher_cls=lambda source, metadata: lambda *arguments: None,
        utils=SimpleNamespace(
            # What a block gets on every GPU without asking for more.
            get_device_properties=lambda device: {"max_shared_mem": 48 * 1024},
            load_binary=lambda *arguments: ("module", "function", 0, 0, 1024),
            unload_module=lambda module: None,
        ),
    )
    triton.runtime.driver.set_active(driver)
    for each in KERNELS:
        each.function.device_caches.clear()


def build(archs: Iterable[int], folder: Path = FOLDER) -> None:
    """Compiles the kernels that a server launches. The process cannot use a GPU afterwards."""
    triton.knobs.cache.dir = str(folder)
    for arch in archs:
        pretend_gpu(arch)
        for kernel in SERVED:
            for variant in kernel.variants:
                kernel.load(variant)


def adopt(folder: Path = FOLDER) -> None:
    """An entry of the cache is a small list of files, which may stay where they are."""
    for listing in folder.glob("*/__grp__*"):
        target = Path(triton.knobs.cache.dir) / listing.relative_to(folder)
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(listing, target)
