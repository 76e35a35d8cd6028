"""From the `--device` option to a device."""

import re
from importlib.util import find_spec

from embank_server.engine.devices.cuda.driver import gpu_count
from embank_server.engine.devices.device import Device
from embank_server.settings import EngineSettings, ServeSettings


def device_names(option: str, workers: int | None) -> list[str]:
    """The device of each worker, assigned round robin. By default each device gets one."""
    has_torch = find_spec("torch") is not None
    if option == "auto":
        names = [f"cuda:{index}" for index in range(gpu_count() if has_torch else 0)] or ["cpu"]
        workers = workers or 1
    elif re.fullmatch(r"cpu|cuda(:\d{1,4})?(,cuda:\d{1,4})*", option):
        names = [
            name if name == "cpu" else f"cuda:{int(name[5:] or 0)}" for name in option.split(",")
        ]
        if option != "cpu" and not has_torch:
            raise ValueError('a GPU needs torch: pip install ".[server]", or use the cuda image')
        workers = workers or len(names)
        if len(names) > workers:
            raise ValueError(f"{len(names)} devices need --workers {len(names)} or more")
    else:
        raise ValueError(f"{option!r} is not auto, cpu, cuda:N or a list such as cuda:0,cuda:1")
    return [names[worker % len(names)] for worker in range(workers)]


def open_device(settings: EngineSettings, worker: int) -> Device:
    """Imports torch only for a GPU."""
    name = settings.devices[worker]
    if name == "cpu":
        from embank_server.engine.devices.cpu import CpuDevice

        return CpuDevice()
    from embank_server.engine.devices.cuda.device import CudaDevice

    return CudaDevice(
        int(name.removeprefix("cuda:")),
        settings.host_tables,
        settings.gpu_cache_bytes,
        workers_on_gpu=settings.devices.count(name),
        workers_on_host=len(settings.devices),
        has_transport=isinstance(settings, ServeSettings),
    )
