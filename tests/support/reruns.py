"""Running the marked kernel tests again, in a process that compiles them differently."""

import os
import re
import subprocess
import sys
from pathlib import Path


def run_python(arguments, environment):
    root = Path(__file__).parents[2]
    environment = os.environ | environment
    result = subprocess.run(
        [sys.executable, *arguments],
        cwd=root,
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


# A marker that is lost would shrink these runs without failing any test.
MIN_TESTS = {"simd": 173, "byte_product": 18, "simd or boundscheck": 232}


def run_kernel_tests(environment, markers):
    marked = re.compile(rf"mark\.({markers.replace(' or ', '|')})")
    # Collecting the other files would take as long as some of these runs.
    tests = sorted(Path(__file__).parents[1].rglob("test_*.py"))
    files = [path for path in tests if marked.search(path.read_text("utf-8"))]
    arguments = ["-m", "pytest", "-qx", "-p", "no:cacheprovider", "-m", markers, *files]
    output = run_python(arguments, environment)
    assert int(re.search(r"(\d+) passed", output)[1]) >= MIN_TESTS[markers]
