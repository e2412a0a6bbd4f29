"""Compiling a kernel and its helpers as one piece."""

import gc
import re

import numba
import pytest
from numba.core.errors import TypingError

from nearkin.simd import compiler
from nearkin.simd.compiler import inlined, kernel


@inlined
def checked_half(value):
    if value % 2:
        raise ValueError("odd")
    return value // 2


def quarter(value):
    return checked_half(checked_half(value))


@pytest.fixture(autouse=True)
def no_cache(monkeypatch):
    monkeypatch.setattr(compiler, "enable_cache", lambda dispatcher: None)


def test_a_helper_is_inlined_and_can_raise():
    compiled = kernel(quarter)
    assert compiled(12) == 3
    with pytest.raises(ValueError, match="odd"):
        compiled(6)
    assert not re.search(r"call .*checked_half", compiled.inspect_llvm(compiled.signatures[0]))


def test_a_users_own_numba_function_can_call_a_helper():
    assert numba.njit(quarter)(12) == 3


@pytest.mark.parametrize("is_collecting", [False, True])
def test_the_garbage_collector_is_left_as_it_was_even_after_an_error(is_collecting):
    try:
        (gc.enable if is_collecting else gc.disable)()
        assert kernel(lambda value: value)(1) == 1
        with pytest.raises(TypingError):
            kernel(lambda value: value.missing)(1)
        assert gc.isenabled() == is_collecting
    finally:
        gc.enable()
