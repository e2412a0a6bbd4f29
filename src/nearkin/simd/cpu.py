"""The instruction set that Numba compiles for, which fixes lane counts and tile shapes."""

import re

from llvmlite import binding
from numba import config
from numba.core.codegen import get_host_cpu_features

_AVX2 = "+sse2,+ssse3,+sse4.1,+sse4.2,+popcnt,+avx,+avx2,+fma,+bmi,+bmi2,+f16c,+lzcnt,+movbe"
_AVX512 = f"{_AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx512cd"
# The NUMBA_CPU_NAME and NUMBA_CPU_FEATURES that select each form.
X86_TARGETS = {
    "portable": ("x86-64", "+sse2"),
    "avx2": ("haswell", _AVX2),
    "avx2_vnni": ("haswell", f"{_AVX2},+avxvnni"),
    "avx512": ("skylake-avx512", _AVX512),
    "avx512_vnni": ("cascadelake", f"{_AVX512},+avx512vnni"),
}
ARM_TARGETS = {
    "neon": ("generic", "+neon"),
    "neon_dotprod": ("generic", "+neon,+dotprod"),
    "neon_i8mm": ("generic", "+neon,+dotprod,+i8mm"),
}

_DOT_PRODUCT = """
define i32 @by_{extension}(<16 x i8> %left, <16 x i8> %right) {{
  %wide_left = {extension} <16 x i8> %left to <16 x i32>
  %wide_right = sext <16 x i8> %right to <16 x i32>
  %products = mul <16 x i32> %wide_left, %wide_right
  %total = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %products)
  ret i32 %total
}}
"""
_REDUCTION = "declare i32 @llvm.vector.reduce.add.v16i32(<16 x i32>)"


def x86_instruction_set(features: set[str]) -> str:
    """Name the best x86 form that a CPU's features allow."""
    if "avx512bw" in features:
        return "avx512_vnni" if "avx512vnni" in features else "avx512"
    if "avx2" in features:
        return "avx2_vnni" if "avxvnni" in features else "avx2"
    return "portable"


def arm_instruction_set(triple: str, cpu_name: str, flags: str) -> str:
    """Name the best NEON form, from the instructions that LLVM picks for two dot products.

    On Arm, the CPU's name implies features that LLVM's list of them leaves out.
    """
    machine = binding.Target.from_triple(triple).create_target_machine(cpu_name, flags)
    functions = [_DOT_PRODUCT.format(extension=extension) for extension in ("sext", "zext")]
    assembly = machine.emit_assembly(binding.parse_assembly("".join(functions) + _REDUCTION))
    found = set(re.findall(r"\b(u?sdot)(?:\.4s)?\s+v", assembly))
    if "sdot" not in found:
        return "neon"
    return "neon_i8mm" if "usdot" in found else "neon_dotprod"


def x86_baseline(features: set[str]) -> tuple[str, str] | None:
    """Give the target of a CPU's x86 form, or None if the CPU lacks one of its features."""
    name, flags = X86_TARGETS[x86_instruction_set(features)]
    return (name, flags) if {flag[1:] for flag in flags.split(",")} <= features else None


_TRIPLE = binding.get_process_triple()
_FLAGS = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_FEATURES = {flag[1:] for flag in _FLAGS.split(",") if flag.startswith("+")}

IS_X86 = _TRIPLE.startswith("x86_64")
IS_ARM = _TRIPLE.startswith(("aarch64", "arm64"))

if IS_ARM:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    _CPU_NAME = config.CPU_NAME or binding.get_host_cpu_name()
    INSTRUCTION_SET = arm_instruction_set(_TRIPLE, _CPU_NAME, _FLAGS)
else:
    INSTRUCTION_SET = x86_instruction_set(_FEATURES)

# The NUMBA_CPU_NAME and NUMBA_CPU_FEATURES whose code runs on every CPU of this instruction set.
BASELINE = x86_baseline(_FEATURES) if IS_X86 else ARM_TARGETS.get(INSTRUCTION_SET, ("generic", ""))

CONVERTS_FLOAT16 = IS_ARM or "f16c" in _FEATURES
HAS_LANE_POPCOUNT = "avx512vpopcntdq" in _FEATURES

CACHE_LINE = 64
# Kernels treat two registers of 128 bits as one.
REGISTER_BYTES = 64 if INSTRUCTION_SET.startswith("avx512") else 32
NATIVE_BYTES = REGISTER_BYTES if INSTRUCTION_SET.startswith("avx") else 16
FLOAT32_LANES = REGISTER_BYTES // 4

# Registers per row of a tile. AVX-512 has 32 vector registers, AVX2 has 16, and NEON 16 pairs.
TILE_REGISTERS = 4 if REGISTER_BYTES == 64 else 2

# Without VNNI, x86 adds two byte products in a saturating int16, exact up to 127 * 127 * 2.
# Without I8MM, NEON multiplies signed bytes.
MAX_UNSIGNED_CODE = 127 if INSTRUCTION_SET in ("avx512", "avx2", "neon", "neon_dotprod") else 255
