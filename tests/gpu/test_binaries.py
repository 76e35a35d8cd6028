"""What the compiler makes of every kernel variant, which the interpreter cannot show."""

import contextlib
import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from embank_kernels.formats import FORMATS
from embank_kernels.gpu.launching.driver import check_launchable
from embank_kernels.gpu.scoring import prepare_queries
from harness.gpu.target import ROOT

SUMMING = {"pool_sums", "_pool_ids"}
DIVIDING = {"_encode_rows", "_encode", "_peaks_to_scales", "score_rows", "code_rows"} | SUMMING
BATCH = {"find", "rebatch", "pad", "move", "prepare_queries"}
READING_VALUES = {"_cast", "_encode_rows", "_encode", "_find_peaks"}


# One test an architecture: xdist would compile again in each worker that got some of the checks.
@pytest.mark.timeout(600)
@pytest.mark.parametrize("arch", [80, 89, 90])
@pytest.mark.slow
def test_every_variant_compiles_to_exact_code_with_wide_loads_that_a_list_can_launch(arch):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.gpu.compiling", str(arch)]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    binaries = json.loads(done.stdout)
    assert {each["kernel"] for each in binaries} >= DIVIDING | READING_VALUES | {
        "_copy",
        "_pad",
    } | BATCH
    for kernel in "pool_sums", "pool_maxima", "score_rows", "gather_values":
        assert [each["variant"] for each in binaries if each["kernel"] == kernel] == list(FORMATS)
    for binary in binaries:
        try:
            assert f".target sm_{arch}" in binary["ptx"]
            check_nothing_spills(binary["resources"])
            check_arithmetic(binary["kernel"], binary["ptx"])
            check_widths(binary["kernel"], binary["variant"], binary["ptx"])
            if binary["kernel"] == "find":  # Another stream adds to update indexes meanwhile.
                assert binary["ptx"].count("ld.volatile.global") == 5
            if binary["kernel"] == "scan_rows":
                assert "mma" in binary["ptx"]
            if binary["kernel"] == "pool_sums":
                check_pooling_loop(binary["ptx"], binary["variant"], key_bytes=8)
            if binary["kernel"] == "_pool_ids":
                check_pooling_loop(binary["ptx"], *binary["variant"])
        except AssertionError as error:
            error.add_note(f"in {binary['kernel']}, variant {binary['variant']}")
            raise


def test_kernels_that_were_built_without_a_gpu_are_not_compiled_again(tmp_path):
    def run(program, cache):
        start = "import triton; from pathlib import Path; "
        start += "from embank_kernels.gpu.launching import prebuilt"
        start += "; del prebuilt.SERVED[2:], prebuilt.SERVED[0]"
        start += f"; built = Path({str(tmp_path / 'built')!r})"
        own = {"TRITON_CACHE_DIR": str(tmp_path / cache), "TRITON_INTERPRET": "0"}
        command = [sys.executable, "-c", f"{start}; {program}"]
        return subprocess.check_output(command, env=os.environ | own, text=True)

    run("prebuilt.build([90], built)", "unused")
    listen = "triton.knobs.compilation.listener = lambda **seen: print(seen['cache_hit'])"
    load = "prebuilt.pretend_gpu(90); prebuilt.SERVED[0].load(None)"
    hits = run(f"{listen}; prebuilt.adopt(built); {load}", "new")
    assert set(hits.split()) == {"True"}


@pytest.mark.parametrize(
    ("parameters", "metadata", "cause"),
    [
        ([".u64 .ptr .global .align 1", *[".u64"] * 6], {}, None),
        ([".u64"] * 8, {}, "not 7 of 64"),
        ([".u32", *[".u64"] * 6], {}, "parameters of 32, 64"),
        ([".u64"] * 7, {"global_scratch_size": 128}, "has global_scratch_size 128"),
    ],
)
def test_a_kernel_that_needs_more_than_a_list_gives_is_refused(parameters, metadata, cause):
    listed = ",\n".join(f".param {each} p{n}" for n, each in enumerate(parameters))
    plain = dict.fromkeys(["global_scratch_size", "profile_scratch_size", "launch_pdl"], 0)
    compiled = SimpleNamespace(
        name="prepare_queries",
        asm={"ptx": f".visible .entry prepare_queries(\n{listed}\n)"},
        metadata=SimpleNamespace(num_ctas=1, launch_cooperative_grid=False, **plain | metadata),
    )
    with pytest.raises(RuntimeError, match=cause) if cause else contextlib.nullcontext():
        check_launchable(prepare_queries, compiled)


def check_nothing_spills(resources):
    usage = dict(re.findall(r"(\w+):(\d+)", resources))
    assert usage["STACK"] == usage["LOCAL"] == "0"
    assert int(usage["REG"]) <= 128  # Room for 16 warps on a multiprocessor.


def check_arithmetic(kernel, ptx):
    operations = set(re.findall(r"\b[a-z][\w.]*\.f32(?:\.\w+)?(?=\s)", ptx))
    assert not [each for each in operations if re.search(r"\.(ftz|approx|full)\b", each)]
    # Without a rounding mode, the assembler would be free to fuse these.
    assert not operations & {"add.f32", "sub.f32", "mul.f32"}
    assert ("fma.rn.f32" in operations) == (kernel in SUMMING | {"scan_rows"})
    assert ("div.rn.f32" in operations) == (kernel in DIVIDING | {"scan_rows"})


def check_widths(kernel, variant, ptx):
    loads, stores = widths("ld", ptx), widths("st", ptx)
    if kernel in ("gather_values", "gather_stored"):
        assert set(loads) == ({4, 8} if variant == "uint2" else {8})
    if kernel in ("gather_values", "pool_sums", "pool_maxima"):
        assert max(stores) == (8 if variant == "fp32" else 16)
    if kernel in READING_VALUES:
        assert {8, 16} <= set(loads)  # Four values of 16 bits, or of 32.
    if kernel in ("_copy", "_pad"):
        unit = variant[0] if kernel == "_copy" else variant
        assert set(loads) == {8, unit}  # Offsets and units.
        assert set(stores) == {unit}
    else:
        assert min(loads) >= 4


def check_pooling_loop(ptx, name, key_bytes):
    """A round loads four rows, and no thread has to wait for another."""
    blocks = re.split(r"^\$L__BB\w+:", ptx, flags=re.MULTILINE)
    (loop,) = [each for each in blocks if "fma.rn" in each and "ld.global" in each]
    weight, codes = 4, min(8, 2 * FORMATS[name].bits)
    a_row = [weight, key_bytes, codes] + [8] * bool(FORMATS[name].header_bytes)
    assert sorted(widths("ld", loop)) == sorted(4 * a_row)
    assert not re.search(r"bar\.sync|shfl|\.shared", loop)


def widths(direction, ptx):
    """The bytes that each access to global memory moves."""
    accesses = re.findall(rf"\b{direction}\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s", ptx)
    return [int(lanes or 1) * int(bits) // 8 for lanes, bits in accesses]
