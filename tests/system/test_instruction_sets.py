"""The choice of an instruction set."""

import pytest
from llvmlite import binding

from nearkin.simd.cpu import ARM_TARGETS, arm_instruction_set


@pytest.mark.parametrize(
    ("triple", "name", "flags", "expected"),
    [
        ("aarch64-unknown-linux-gnu", "generic", "", "neon"),
        ("aarch64-unknown-linux-gnu", "cortex-a72", "+neon,+crc", "neon"),
        ("aarch64-unknown-linux-gnu", "a64fx", "+neon,+sve", "neon"),
        ("aarch64-unknown-linux-gnu", "generic", "+dotprod", "neon_dotprod"),
        ("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon,+lse", "neon_dotprod"),
        ("aarch64-unknown-linux-gnu", "neoverse-v1", "+neon,+sve", "neon_i8mm"),
        ("aarch64-unknown-linux-gnu", "neoverse-v2", "+neon,+sve,+sve2", "neon_i8mm"),
        ("arm64-apple-darwin", "apple-m1", "", "neon_dotprod"),
        ("arm64-apple-darwin", "apple-m2", "", "neon_i8mm"),
        ("aarch64-pc-windows-msvc", "oryon-1", "+neon", "neon_i8mm"),
        *(("aarch64-unknown-linux-gnu", *target, form) for form, target in ARM_TARGETS.items()),
    ],
)
def test_an_arm_cpu_gets_the_dot_products_that_its_name_implies(triple, name, flags, expected):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    assert arm_instruction_set(triple, name, flags) == expected
