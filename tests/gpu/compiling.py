"""Compiles every kernel variant for a GPU that is not there: `python -m tests.gpu.compiling ARCH`.

Names of kernels may follow. Each binary comes from the same `Kernel.load` as a server's, and must
pass the same check of its parameters. Prints JSON: each variant's PTX, machine code and resources.
"""

import json
import subprocess
import sys

import triton

import embank_server.lookup.gpu.stages
import embank_server.search.gpu_kernel  # noqa: F401
from embank_kernels.gpu.launching import prebuilt
from embank_kernels.gpu.launching.driver import check_launchable
from embank_kernels.gpu.launching.jit import KERNELS


def describe(kernel, variant):
    compiled = kernel.load(variant)
    check_launchable(kernel, compiled)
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
    names = sys.argv[2:]
    chosen = [each for each in KERNELS if not names or each.command.__name__ in names]
    json.dump([describe(each, variant) for each in chosen for variant in each.variants], sys.stdout)


if __name__ == "__main__":
    main()
