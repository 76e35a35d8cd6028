"""The kernels as compiled for CPUs other than this one."""

import os
import platform
import re
import subprocess
import sys

import pytest

from tests.kernels.cpu.exercise import digest, exercise

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 CPUs")

PRINT_POOL = """
import sys
from llvmlite import binding
from embank_kernels.cpu.ops.pooling import pool_bags

pool_bags.compiled
(compiled,) = pool_bags.dispatcher.overloads.values()
if "arm" not in sys.argv:
    print(compiled.library.get_asm_str())
    sys.exit()

binding.initialize_all_targets()
binding.initialize_all_asmprinters()
arm = binding.Target.from_triple("aarch64-linux-gnu").create_target_machine()
module = binding.parse_assembly(compiled.library.get_llvm_str())
module.triple, module.data_layout = arm.triple, str(arm.target_data)
print(arm.emit_assembly(module))
"""


def run_for(cpu, *arguments, **env):
    env = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": ""} | env
    return subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True)


@pytest.mark.parametrize("cpu", ["haswell", "znver2"])
@pytest.mark.slow
def test_other_cpus_give_the_same_bytes(cpu):
    """Without AMD's own instructions, Zen's code runs on any CPU with AVX2."""
    run = run_for(cpu, "-m", "tests.kernels.cpu.exercise", NUMBA_CPU_FEATURES="-sse4a")
    assert run.stdout.strip() == digest(exercise()), run.stderr


def pooling_assembly(cpu, features, cache, *arguments):
    env = {"NUMBA_CPU_FEATURES": features, "EMBANK_CACHE_DIR": str(cache)}
    run = run_for(cpu, "-c", PRINT_POOL, *arguments, **env)
    assert run.returncode == 0, run.stderr
    return run.stdout


def test_pooling_is_vectorized_for_avx512(tmp_path):
    avx512 = pooling_assembly("skylake-avx512", "+avx512bw", tmp_path)
    assert re.search(r"vperm(d|ps).*%zmm", avx512)
    assert re.search(r"vpmovzxbd.*%zmm", avx512) and re.search(r"vfmadd\d+ps.*%zmm", avx512)
    assert not re.search(r"vfmadd\d+ps.*%[xy]mm", avx512)


def test_pooling_is_vectorized_for_arm(tmp_path):
    """Without AVX-512, the code names no instruction of x86."""
    arm = pooling_assembly("haswell", "", tmp_path, "arm")
    assert re.search(r"fmla\s+v\d+\.4s", arm) and "fcvtl" in arm
    assert not re.search(r"\bbl\s+__", arm)  # No conversion is left to a library routine.


@pytest.mark.parametrize("cpu", ["sandybridge", "generic"])
def test_a_cpu_without_f16c_is_refused(cpu):
    run = run_for(cpu, "-c", "from embank_kernels import cpu; cpu.warm_up()")
    assert run.returncode == 1
    assert "RuntimeError: Embank's CPU kernels need F16C" in run.stderr
