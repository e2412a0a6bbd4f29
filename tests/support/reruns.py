"""Running the marked kernel tests again, in a process that compiles them differently.

This module is also a pytest plugin in that process, where it lists the kernels that ran.
"""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

from numba.core.dispatcher import Dispatcher

ROOT = Path(__file__).parents[2]


def run_python(arguments, environment):
    environment = os.environ | environment
    result = subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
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
    tests = sorted((ROOT / "tests").rglob("test_*.py"))
    files = [path for path in tests if marked.search(path.read_text("utf-8"))]
    arguments = ["-m", "pytest", "-qx", "-p", "no:cacheprovider", "-p", "reruns", "-m", markers]
    output = run_python([*arguments, *files], environment)
    assert not re.search(r"\d+ (skipped|xfailed)", output.splitlines()[-1]), output[-4000:]
    # A marker that is lost would shrink the run without failing any test. So each module with
    # vector code must have run, and so must the tests of the vector operations themselves.
    ran = set(re.search(r"Kernels ran in:(.*)", output)[1].split())
    missed = modules_to_cover(markers) - ran
    assert not missed, f"No test marked {markers} runs a kernel of {sorted(missed)}."
    if markers != "byte_product":
        assert tests_of_vector_operations() <= set(files)


def modules_to_cover(markers):
    """Name the modules with kernels whose code the run is meant to test."""
    uses = r"add_byte_products\(" if markers == "byte_product" else r"\b(load\w*|filled|store)\("
    source = ROOT / "src"
    texts = {path: path.read_text("utf-8") for path in source.rglob("*.py")}
    modules = {
        ".".join(path.relative_to(source).with_suffix("").parts)
        for path, text in texts.items()
        if "\n@kernel" in text and re.search(uses, text)
    }
    assert modules
    return modules


def tests_of_vector_operations():
    modules = (ROOT / "src" / "nearkin" / "simd").glob("*.py")
    names = [path.name for path in modules if re.search(r"(?i)\blanes\b", path.read_text("utf-8"))]
    return {test for name in names for test in (ROOT / "tests" / "simd").glob(f"test_{name}")}


def pytest_terminal_summary(terminalreporter):
    pending = [
        value.py_func
        for name, module in list(sys.modules.items())
        if name.startswith("nearkin.")
        for value in vars(module).values()
        if isinstance(value, Dispatcher) and value.signatures
    ]
    # A kernel that comes from the cache holds the code of those that it calls, and loads none.
    ran = set()
    while pending:
        function = pending.pop()
        if inspect.isfunction(function) and function not in ran:
            ran.add(function)
            called = map(function.__globals__.get, function.__code__.co_names)
            pending += [one.py_func if isinstance(one, Dispatcher) else one for one in called]
    modules = sorted({function.__module__ for function in ran})
    terminalreporter.write_line(" ".join(["Kernels ran in:", *modules]))
