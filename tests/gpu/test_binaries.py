"""What the compiler makes of every kernel variant, which the interpreter cannot show."""

import json
import os
import re
import subprocess
import sys

import pytest

from embank_kernels.formats import FORMATS
from tests.gpu.target import ROOT

DIVIDING = {"_encode_rows", "_encode", "_peaks_to_scales", "_pool", "_score"}
BATCH = {"find", "rebatch", "pad", "move"}
READING_VALUES = {"_cast", "_encode_rows", "_encode", "_find_peaks"}


# One test an architecture: xdist would compile again in each worker that got some of the checks.
@pytest.mark.timeout(600)
@pytest.mark.parametrize("arch", [80, 89, 90])
@pytest.mark.slow
def test_every_variant_compiles_before_traffic_to_exact_code_with_wide_loads(arch):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.gpu.compiling", str(arch)]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["compiled_after_warm_up"] == []

    binaries = report["binaries"]
    assert {each["kernel"] for each in binaries} >= DIVIDING | READING_VALUES | {
        "_copy",
        "_pad",
    } | BATCH
    for kernel in "_pool", "pool_maxima", "_score", "_gather":
        assert [each["variant"] for each in binaries if each["kernel"] == kernel] == list(FORMATS)
    for binary in binaries:
        try:
            assert f".target sm_{arch}" in binary["ptx"]
            check_nothing_spills(binary["resources"])
            check_arithmetic(binary["kernel"], binary["ptx"])
            check_widths(binary["kernel"], binary["variant"], binary["ptx"])
            if binary["kernel"] == "find":  # Another stream adds to update indexes meanwhile.
                assert binary["ptx"].count("ld.volatile.global") == 5
            if binary["kernel"] == "_pool":
                check_pooling_loop(FORMATS[binary["variant"]], binary["ptx"])
        except AssertionError as error:
            error.add_note(f"in {binary['kernel']}, variant {binary['variant']}")
            raise


def test_kernels_that_were_built_without_a_gpu_are_not_compiled_again(tmp_path):
    def run(program, cache):
        start = "import triton; from pathlib import Path; from embank_kernels.gpu import prebuilt"
        start += f"; prebuilt.KERNELS[1:] = []; built = Path({str(tmp_path / 'built')!r})"
        own = {"TRITON_CACHE_DIR": str(tmp_path / cache), "TRITON_INTERPRET": "0"}
        command = [sys.executable, "-c", f"{start}; {program}"]
        return subprocess.check_output(command, env=os.environ | own, text=True)

    run("prebuilt.build([90], built)", "unused")
    listen = "triton.knobs.compilation.listener = lambda **seen: print(seen['cache_hit'])"
    hits = run(
        f"{listen}; prebuilt.adopt(built); prebuilt.pretend_gpu(90); prebuilt.warm_up()", "new"
    )
    assert set(hits.split()) == {"True"}


def check_nothing_spills(resources):
    usage = dict(re.findall(r"(\w+):(\d+)", resources))
    assert usage["STACK"] == usage["LOCAL"] == "0"
    assert int(usage["REG"]) <= 128  # Room for 16 warps on a multiprocessor.


def check_arithmetic(kernel, ptx):
    operations = set(re.findall(r"\b[a-z][\w.]*\.f32(?:\.\w+)?(?=\s)", ptx))
    assert not [each for each in operations if re.search(r"\.(ftz|approx|full)\b", each)]
    # Without a rounding mode, the assembler would be free to fuse these.
    assert not operations & {"add.f32", "sub.f32", "mul.f32"}
    assert ("fma.rn.f32" in operations) == (kernel == "_pool")
    assert ("div.rn.f32" in operations) == (kernel in DIVIDING)


def check_widths(kernel, variant, ptx):
    loads, stores = widths("ld", ptx), widths("st", ptx)
    if kernel in ("_gather", "_gather_codes"):
        assert set(loads) == ({4, 8} if variant == "uint2" else {8})
    if kernel in ("_gather", "_pool", "pool_maxima"):
        assert max(stores) == (8 if variant == "fp32" else 16)
    if kernel in READING_VALUES:
        assert {8, 16} <= set(loads)  # Four values of 16 bits, or of 32.
    if kernel in ("_copy", "_pad"):
        assert set(loads) == {8, variant}  # Offsets and units.
        assert set(stores) == {variant}
    else:
        assert min(loads) >= 4


def check_pooling_loop(format, ptx):
    """A round loads four rows, and no thread has to wait for another."""
    blocks = re.split(r"^\$L__BB\w+:", ptx, flags=re.MULTILINE)
    (loop,) = [each for each in blocks if "fma.rn" in each and "ld.global" in each]
    weight, address, codes = 4, 8, min(8, 2 * format.bits)
    a_row = [weight, address, codes] + [8] * bool(format.header_bytes)
    assert sorted(widths("ld", loop)) == sorted(4 * a_row)
    assert not re.search(r"bar\.sync|shfl|\.shared", loop)


def widths(direction, ptx):
    """The bytes that each access to global memory moves."""
    accesses = re.findall(rf"\b{direction}\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s", ptx)
    return [int(lanes or 1) * int(bits) // 8 for lanes, bits in accesses]
