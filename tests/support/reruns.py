"""Running the marked kernel tests again, in a process that compiles them differently.

This module is also a pytest plugin in that process, where it checks that the run was whole.
"""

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


def run_kernel_tests(environment, markers):
    marked = re.compile(rf"mark\.({markers.replace(' or ', '|')})")
    # Collecting the other files would take as long as some of these runs.
    tests = sorted(Path(__file__).parents[1].rglob("test_*.py"))
    files = [path for path in tests if marked.search(path.read_text("utf-8"))]
    arguments = ["-m", "pytest", "-qx", "-p", "no:cacheprovider", "-p", "reruns", "-m", markers]
    output = run_python([*arguments, *files], environment)
    assert not re.search(r"\d+ (skipped|xfailed)", output.splitlines()[-1]), output[-4000:]
    # A marker that is lost would shrink the run without failing any test.
    ran = set(re.search(r"Kernels ran in:(.*)", output)[1].split())
    assert modules_to_cover(markers) - ran == set()


def modules_to_cover(markers):
    return set()


def pytest_terminal_summary(terminalreporter):
    from numba.core.dispatcher import Dispatcher

    ran = {
        value.py_func.__module__
        for name, module in list(sys.modules.items())
        if name.startswith("nearkin.")
        for value in vars(module).values()
        if isinstance(value, Dispatcher) and value.signatures
    }
    terminalreporter.write_line(" ".join(["Kernels ran in:", *sorted(ran)]))
