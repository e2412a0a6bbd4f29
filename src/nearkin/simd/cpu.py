"""The instruction set that Numba compiles for, which fixes lane counts and tile shapes."""

from numba import config
from numba.core.codegen import get_host_cpu_features

_enabled = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_FEATURES = {flag[1:] for flag in _enabled.split(",") if flag.startswith("+")}

if "avx512bw" in _FEATURES:
    INSTRUCTION_SET = "avx512_vnni" if "avx512vnni" in _FEATURES else "avx512"
elif "avx2" in _FEATURES:
    INSTRUCTION_SET = "avx2_vnni" if "avxvnni" in _FEATURES else "avx2"
else:
    INSTRUCTION_SET = "portable"

CONVERTS_FLOAT16 = not _FEATURES.isdisjoint({"f16c", "neon"})

CACHE_LINE = 64
REGISTER_BYTES = 64 if INSTRUCTION_SET.startswith("avx512") else 32
FLOAT32_LANES = REGISTER_BYTES // 4

# Registers per row of a tile. AVX-512 has 32 vector registers, and AVX2 has 16.
TILE_REGISTERS = 4 if REGISTER_BYTES == 64 else 2

# Without VNNI, x86 adds two byte products in a saturating int16, exact up to 127 * 127 * 2.
MAX_UNSIGNED_CODE = 127 if INSTRUCTION_SET in ("avx512", "avx2") else 255
