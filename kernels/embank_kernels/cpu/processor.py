"""What the CPU that kernels are compiled for can do. The cache keeps each CPU's code apart."""

import functools

from llvmlite import binding
from numba.core import registry


def _target() -> tuple[str, str, str]:
    """The triple, the CPU's name and its features."""
    return registry.cpu_target.target_context.codegen().magic_tuple()  # type: ignore[no-any-return]


def has_avx512() -> bool:
    return "+avx512bw" in _target()[2].split(",")


def is_zen() -> bool:
    """Whether the cores are AMD's, which need other prefetches than Intel's."""
    return _target()[1].startswith("znver")


@functools.cache
def require_fp16_conversion() -> None:
    """Refuses a CPU without fp16 conversion, where LLVM would call a missing routine and crash."""
    triple, cpu, features = _target()
    machine = binding.Target.from_triple(triple).create_target_machine(cpu=cpu, features=features)
    probe = "define float @widen(half %x) { %y = fpext half %x to float\n ret float %y }"
    assembly = machine.emit_assembly(binding.parse_assembly(probe))
    if "__extendhfsf2" in assembly or "__gnu_h2f_ieee" in assembly:
        raise RuntimeError(
            f"Embank's CPU kernels need F16C, which the target CPU ({cpu}) lacks; use an x86 CPU "
            "from 2013 or later, let the virtual machine pass the host's CPU through, or unset "
            "NUMBA_CPU_NAME and NUMBA_CPU_FEATURES"
        )
