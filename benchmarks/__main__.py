"""Run the benchmarks, and print each figure beside its target. A wrong answer stops the run."""

import argparse
import os
import platform
import re
from pathlib import Path


def _cpu() -> tuple[str, str]:
    """Give the CPU's name and its flags, where Linux tells them."""
    path = Path("/proc/cpuinfo")
    text = path.read_text() if path.exists() else ""
    name = re.search(r"model name\s*: (.*)", text)
    return name[1] if name else platform.processor(), text


def main() -> None:
    name, flags = _cpu()
    # OpenBLAS reads these as it loads, and some builds take a new CPU for an old one.
    os.environ.pop("OPENBLAS_L2_SIZE", None)
    if "avx2" in flags:
        has_avx512 = "avx512bw" in flags and os.environ.get("NUMBA_CPU_NAME") != "haswell"
        os.environ["OPENBLAS_CORETYPE"] = "SkylakeX" if has_avx512 else "Haswell"

    from llvmlite.binding import get_host_cpu_name
    from threadpoolctl import threadpool_info

    from benchmarks.suites import (
        applications,
        approximate,
        arm,
        boosting,
        calls,
        commands,
        diagnostics,
        edits,
        exact,
        extreme_sizes,
        instruction_sets,
        interval_coverage,
        joins,
        kinds_of_search,
        later_rows,
        millions,
        missing_cells,
        one_off,
        random_workloads,
        reading,
        records,
        scale,
        scikit_learn,
        series,
        suspects,
        tuning,
    )
    from benchmarks.support.peers import CORES
    from nearkin.simd.cpu import INSTRUCTION_SET

    suites = {
        suite.__name__: suite
        for module in (
            exact,
            instruction_sets,
            arm,
            calls,
            edits,
            one_off,
            kinds_of_search,
            applications,
            joins,
            scikit_learn,
            random_workloads,
            tuning,
            boosting,
            interval_coverage,
            missing_cells,
            later_rows,
            approximate,
            millions,
            series,
            diagnostics,
            suspects,
            records,
            reading,
            commands,
            scale,
            extreme_sizes,
        )
        for suite in module.SUITES
    }
    listing = "\n".join(f"  {key:<18}{suite.__doc__}" for key, suite in suites.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog=listing,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help="any of those below; all by default"
    )
    chosen = parser.parse_args().suites or suites
    if unknown := set(chosen) - set(suites):
        parser.error(f"no suite is named {unknown.pop()}")

    blas = {library["architecture"] for library in threadpool_info() if "architecture" in library}
    print(
        f"{name} ({get_host_cpu_name()}), {CORES} cores, {INSTRUCTION_SET} kernels, BLAS for "
        f"{', '.join(blas)}",
        flush=True,
    )
    for key in chosen:
        suites[key]()


if __name__ == "__main__":
    main()
