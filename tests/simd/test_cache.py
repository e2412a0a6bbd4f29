"""The compile cache: what its digest covers, and its fallback when Numba's internals change."""

import ast
import functools
import re
import shutil
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numba
import pytest
from numba.core import caching, codegen
from numba.core.compiler import CompileResult

import nearkin
from nearkin.metrics import make_space
from nearkin.simd import cache, cpu
from nearkin.simd.compiler import kernel

PACKAGE = Path(nearkin.__file__).parent


def double(value):
    return 2 * value


def forget_folders():
    cache.writable_folder.cache_clear()
    cache._preferred_folders.cache_clear()


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    forget_folders()
    yield tmp_path
    forget_folders()


def cache_hits():
    compiled = kernel(double)
    assert compiled(21) == 42
    return len(compiled.stats.cache_hits)


def imported_at_top_level(module):
    """List the modules of ours that a module imports, by its syntax tree."""
    nodes, names = [ast.parse(Path(find_spec(module).origin).read_text("utf-8"))], set()
    while nodes:
        node = nodes.pop()
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            names |= {node.module, *(f"{node.module}.{one.name}" for one in node.names)}
        elif isinstance(node, ast.Import):
            names |= {one.name for one in node.names} - {"nearkin"}  # Its names load lazily.
        elif not isinstance(node, ast.FunctionDef) and not is_type_checking_block(node):
            nodes += ast.iter_child_nodes(node)
    return names & set(cache._SOURCES)


def is_type_checking_block(node):
    return isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"


def modules_with(pattern):
    paths = [path for path in PACKAGE.rglob("*.py") if re.search(pattern, path.read_text("utf-8"))]
    names = [".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts) for path in paths]
    return {name.removesuffix(".__init__") for name in names}


def modules_that_change_the_digest(module, argument_types=()):
    key = (argument_types,)
    before, changing = cache._digest(module, key), set()
    for name, source in cache._SOURCES.items():
        with mock.patch.dict(cache._SOURCES, {name: source._replace(digest=b"edited")}):
            if cache._digest(module, key) != before:
                changing.add(name)
    return changing


def test_an_edit_changes_the_hash_of_its_own_file(tmp_path):
    package = tmp_path / "nearkin"
    shutil.copytree(PACKAGE, package, ignore=shutil.ignore_patterns("__pycache__"))
    assert cache._read_sources(package) == cache._SOURCES
    for path in package.rglob("*.py"):
        path.write_bytes(path.read_bytes() + b"\n")
    edited = cache._read_sources(package)
    assert set(edited) == modules_with("")
    assert all(edited[name].digest != cache._SOURCES[name].digest for name in edited)


def test_a_kernel_is_compiled_again_after_an_edit_to_any_module_that_it_can_reach():
    imports = functools.cache(imported_at_top_level)
    for module in modules_with(r"(?m)^@(kernel|record)"):
        expected = {module}
        while new := set().union(*map(imports, expected)) - expected:
            expected |= new
        assert modules_that_change_the_digest(module) == expected, module


def test_a_kernel_is_compiled_again_after_an_edit_to_a_record_that_it_is_called_with():
    metric = make_space("canberra", {}).metric
    nested = numba.typeof((1, (metric, 2.0)))
    assert type(metric).__module__ not in modules_that_change_the_digest("nearkin.simd.chain")
    changing = modules_that_change_the_digest("nearkin.simd.chain", (nested,))
    assert changing >= modules_that_change_the_digest(type(metric).__module__)


def test_no_kernel_can_reach_the_command_line_or_an_estimator():
    reached = cache._reachable_modules(modules_with(r"(?m)^@(kernel|record)"))
    with_help = modules_with(r"help=|class \w+\(.*(BaseEstimator|ClassifierMixin|RegressorMixin)")
    assert with_help
    assert not reached & with_help


def test_code_is_reused_until_the_digest_changes(cache_folder, monkeypatch):
    assert cache_hits() == 0
    assert cache_hits() == 1, "The cache does not work with this version of Numba."
    edited = cache._SOURCES["nearkin.simd.lanes"]._replace(digest=b"edited")
    monkeypatch.setitem(cache._SOURCES, "nearkin.simd.lanes", edited)
    assert cache_hits() == 0


DAMAGE = {
    "empty": lambda content: b"",
    "cut": lambda content: content[: len(content) // 2],
    "zeros": lambda content: bytes(len(content)),
    "a hole": lambda content: content[:500] + bytes(500) + content[1000:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_compiled_and_written_again(damage, cache_folder):
    cache_hits()
    (path,) = cache_folder.rglob("*.nbc")
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert [cache_hits(), cache_hits()] == [0, 1]


def test_a_folder_that_cannot_be_written_is_still_read(cache_folder, monkeypatch):
    def refuse(locator):
        raise PermissionError

    assert cache_hits() == 0
    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", refuse)
    forget_folders()
    assert cache.writable_folder() is None
    assert cache_hits() == 1


def pretend_cpu(monkeypatch, name, flags):
    monkeypatch.setattr(codegen.CPUCodegen, "magic_tuple", lambda self: ("triple", name, flags))


def test_another_cpu_takes_only_the_baseline_of_its_own_instruction_set(cache_folder, monkeypatch):
    pretend_cpu(monkeypatch, "first", "")
    cache_hits()
    pretend_cpu(monkeypatch, "second", "")
    assert cache_hits() == 0

    with monkeypatch.context() as patch:
        pretend_cpu(patch, *cpu.BASELINE)
        patch.setattr(cache.KernelCache, "is_baseline", True)
        assert cache_hits() == 0
    pretend_cpu(monkeypatch, "third", "")
    assert cache_hits() == 1
    monkeypatch.setattr(cache, "BASELINE", ("another", "+set"))
    assert cache_hits() == 0


@pytest.mark.parametrize("form", cpu.X86_TARGETS)
def test_an_x86_cpu_has_a_baseline_only_if_it_has_all_of_its_features(form):
    target = cpu.X86_TARGETS[form]
    features = set(target[1].replace("+", "").split(","))
    assert cpu.x86_baseline(features | {"sha"}) == target
    assert cpu.x86_baseline(features - {"sse2"}) is None


CHANGES = {
    "no folder class": lambda patch: patch.delattr(caching, "CompileResultCacheImpl"),
    "other constructor": lambda patch: patch.setattr(
        caching.CacheImpl, "__init__", lambda self, py_func, options: None
    ),
    "no _reduce": lambda patch: patch.delattr(CompileResult, "_reduce"),
    "no magic_tuple": lambda patch: patch.delattr(codegen.CPUCodegen, "magic_tuple"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_kernels_compile_without_a_cache_if_numba_has_changed(change, cache_folder, monkeypatch):
    CHANGES[change](monkeypatch)
    assert cache_hits() == 0
    assert not list(cache_folder.rglob("*.nb?"))


def test_a_file_is_compiled_again_if_numba_cannot_rebuild_it(cache_folder, monkeypatch):
    cache_hits()
    monkeypatch.setattr(CompileResult, "_rebuild", lambda context: None)
    assert cache_hits() == 0
