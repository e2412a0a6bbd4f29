"""Estimates of the inner loops on Arm cores, from LLVM's models of them. Nothing is timed."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

from llvmlite.binding import llvm_version_info

from benchmarks.support.harness import report

CORES = ("neoverse-n1", "neoverse-v2", "apple-m1")
# For each scan, the instructions that do its work. Its inner loop is the one with the most.
WORK = {
    "va_file": "u?sdot|sudot",
    "va_file, Manhattan": "uabd|udot",
    "brute": "fmla",
    "brute, Manhattan": "fabd|fadd",
    "brute, Hamming": "and|cnt|udot",
    "kd_tree": "fcmgt|bif|bit|bsl|fsub|fmul|fadd",
    "graph, lists": "u?sdot|sudot",
    "graph, projection": "u?sdot|sudot",
}
_BYTE_SCANS = ("va_file", "va_file, Manhattan", "graph, lists")
_MCA = f"llvm-mca-{llvm_version_info[0]}"  # The version that Numba compiles with.
_ITERATIONS = 200
_ROOT = Path(__file__).parents[2]

_BROADCAST = re.compile(r"ld1r|ldr\s+[sd]\d")
_SPILL = re.compile(r"\[(sp|x29)\b")
# Arithmetic on one float, a product of integers, or a lane moved to or from a general register.
_SCALAR = re.compile(
    r"(f(?!mov)\w+\s+[sd]\d|(mul|madd)\s+[wx]|[usf]?mov\s+([wx]\d+, [vsd]|v\S+\], [wx]))"
)


def _inner_loops(assembly: str) -> list[list[str]]:
    """List the instructions of each run that starts at a label and first branches back to it."""
    loops = []
    for label, text in re.findall(r"^(\.LBB\w+):(.*?)(?=^\.LBB|\Z)", assembly, re.M | re.S):
        lines = [line.strip() for line in text.splitlines() if re.match(r"\t[a-z]", line)]
        end = next((at for at, line in enumerate(lines) if ".LBB" in line), None)
        if end is not None and lines[end].endswith(label):
            loops.append(lines[: end + 1])
    return loops


def _work(loop: list[str], mnemonics: str) -> list[str]:
    return [line for line in loop if re.match(rf"({mnemonics})\s+v", line)]


def _cycles(core: str, lines: list[str]) -> tuple[float, float]:
    """Give a loop's simulated cycles, and the fewest that the core's pipes and width allow."""
    command = [_MCA, "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={_ITERATIONS}", "-json"]
    output = subprocess.run(
        command, input="\n".join(lines), capture_output=True, text=True, check=True
    ).stdout
    summary = json.loads(output)["CodeRegions"][0]["SummaryView"]
    return summary["TotalCycles"] / _ITERATIONS, summary["BlockRThroughput"]


def judge(core: str, scan: str, assembly: str) -> None:
    """Report on the loops of a scan's tiles, and on the speed of the tallest."""
    loops = [loop for loop in _inner_loops(assembly) if _work(loop, WORK[scan])]
    # A loop that divides serves only the pairs whose sum overflows.
    loops = [loop for loop in loops if not _work(loop, "fdiv")]
    # The loop of a tile is one that broadcasts a value of each query.
    tiles = [loop for loop in loops if any(map(_BROADCAST.match, loop))] or loops
    if not tiles:
        raise AssertionError(f"no loop of {scan} has {WORK[scan]} on {core}")
    loop = max(tiles, key=lambda loop: len(_work(loop, WORK[scan])))
    work = _work(loop, WORK[scan])
    cycles = _cycles(core, loop)[0]
    share = _cycles(core, work)[1] / cycles
    details = f"{len(work)} of {len(loop)} instructions do the work, in {cycles:.1f} cycles"
    if scan in _BYTE_SCANS:
        report(f"{core}, {scan}, share of the peak", details, share, at_least=0.6)
    n_faults = sum(
        bool(_SPILL.search(line) or _SCALAR.match(line)) for tile in tiles for line in tile
    )
    details = f"{details}: {share:.0%} of the peak"
    report(f"{core}, {scan}, spills or scalars", details, n_faults, at_most=0)


def arm() -> None:
    """The inner loops, compiled for three Arm cores and judged by llvm-mca."""
    if not shutil.which(_MCA):
        sys.exit(f"{_MCA} is missing; install it with: apt-get install {_MCA.replace('-mca', '')}")
    for core in CORES:
        command = [sys.executable, "-m", "benchmarks.support.arm_assembly", core, *WORK]
        output = subprocess.run(command, cwd=_ROOT, stdout=subprocess.PIPE, check=True).stdout
        instruction_set, assembly = json.loads(output)
        print(f"{core}: {instruction_set} kernels")
        for scan in WORK:
            judge(core, scan, assembly[scan])


SUITES = [arm]
