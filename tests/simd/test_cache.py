"""The compile cache: what its digest covers, and its fallback when Numba's internals change."""

import shutil
from pathlib import Path

import numba
import pytest
from numba.core import caching

import nearkin
from nearkin.simd import cache
from nearkin.simd.compiler import kernel


def double(value):
    return 2 * value


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    cache._cache_class.cache_clear()
    yield tmp_path
    cache._cache_class.cache_clear()


def cache_hits():
    compiled = kernel(double)
    assert compiled(21) == 42
    return len(compiled.stats.cache_hits)


def test_the_digest_changes_with_every_source_file(tmp_path):
    package = tmp_path / "nearkin"
    shutil.copytree(
        Path(nearkin.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__")
    )
    assert cache._environment_digest(package) == cache._ENVIRONMENT
    sources = list(package.rglob("*.py"))
    digests = {cache._ENVIRONMENT}
    for path in sources:
        path.write_bytes(path.read_bytes() + b"\n")
        digests.add(cache._environment_digest(package))
    assert len(digests) == len(sources) + 1


def test_code_is_reused_until_the_digest_changes(cache_folder, monkeypatch):
    assert cache_hits() == 0
    assert cache_hits() == 1, "The cache does not work with this version of Numba."
    monkeypatch.setattr(cache, "_ENVIRONMENT", b"edited")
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


def _rename_attribute(patch, name):
    original = caching.Cache.__init__

    def initialize(self, py_func):
        original(self, py_func)
        self._renamed = vars(self).pop(name)

    patch.setattr(caching.Cache, "__init__", initialize)


CHANGES = {
    "no function cache": lambda patch: patch.delattr(caching, "FunctionCache"),
    "no file class": lambda patch: patch.delattr(caching, "IndexDataCacheFile"),
    "no _save_data": lambda patch: patch.delattr(caching.IndexDataCacheFile, "_save_data"),
    "other _load_data": lambda patch: patch.setattr(
        caching.IndexDataCacheFile, "_load_data", lambda self, name, version: None
    ),
    "other constructor": lambda patch: patch.setattr(
        caching.Cache, "__init__", lambda self, py_func, options: None
    ),
    "no _cache_file": lambda patch: _rename_attribute(patch, "_cache_file"),
    "no _impl": lambda patch: _rename_attribute(patch, "_impl"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_kernels_compile_without_a_cache_if_numba_has_changed(change, cache_folder, monkeypatch):
    CHANGES[change](monkeypatch)
    assert cache_hits() == 0
    assert not list(cache_folder.rglob("*.nb?"))
