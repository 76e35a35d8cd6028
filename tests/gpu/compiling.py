"""Compiles every kernel variant for a GPU that is not there: `python -m tests.gpu.compiling ARCH`.

Only the driver is replaced, so each binary comes from the same `Kernel.load` as a server's. Prints
JSON, with each variant's PTX and the machine code and resources of its binary.
"""

import json
import subprocess
import sys

import torch
import triton

import embank_server.lookup.gpu.kernels  # noqa: F401
from embank_kernels import gpu
from embank_kernels.gpu import prebuilt
from embank_kernels.gpu.jit import KERNELS, Pointer


def launch_with_other_arguments(kernel, variant):
    """With all that Triton would compile anew for: dtypes, alignments and special integers."""
    parameters = kernel.function.signature.parameters.values()
    types = [each.annotation for each in parameters][: -len(kernel.variants[variant]) or None]
    for number, tensor in [
        (1, torch.zeros(4, dtype=torch.float16)[1:]),
        (3, torch.zeros(4, dtype=torch.int64)),
        (16, torch.zeros(4, dtype=torch.float8_e4m3fn)),
        (2**40, torch.zeros(4, dtype=torch.uint8)[3:]),
    ]:
        kernel(1, *(tensor if each is Pointer else number for each in types), variant=variant)


def describe(kernel, variant):
    compiled = kernel.load(variant)
    cubin = compiled.metadata_group[f"{compiled.name}.cubin"]
    dump = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
    return {
        "kernel": compiled.name,
        "variant": variant,
        "ptx": compiled.asm["ptx"],
        "cubin": cubin,
        "resources": subprocess.run(dump, capture_output=True, text=True, check=True).stdout,
    }


def main():
    prebuilt.pretend_gpu(int(sys.argv[1]))
    gpu.warm_up()
    late = []
    triton.knobs.runtime.jit_post_compile_hook = lambda **details: late.append(details["repr"])
    binaries = []
    for kernel in KERNELS:
        for variant in kernel.variants:
            launch_with_other_arguments(kernel, variant)
            binaries.append(describe(kernel, variant))
    json.dump({"binaries": binaries, "compiled_after_warm_up": late}, sys.stdout)


if __name__ == "__main__":
    main()
