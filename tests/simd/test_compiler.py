"""`record` gives named tuples methods in kernels, and guards the namespace that they share."""

from typing import NamedTuple

import numba
import pytest

from nearkin.simd import compiler
from nearkin.simd.compiler import record


@pytest.fixture
def square(monkeypatch):
    """A record whose names are forgotten after the test."""
    monkeypatch.setattr(compiler, "_methods", dict(compiler._methods))
    monkeypatch.setattr(compiler, "_fields", dict(compiler._fields))

    @record
    class Square(NamedTuple):
        side_length: float

        def prism_volume(self, height: float) -> float:
            return self.side_length**2 * height

    return Square


def test_a_kernel_calls_the_method_of_each_class(square):
    @record
    class Triangle(square):
        def prism_volume(self, height):  # Annotations may differ.
            return self.side_length**2 * height / 2

    volume = numba.njit(lambda shape: shape.prism_volume(10.0))
    assert volume(square(3.0)) == 90
    assert volume(Triangle(3.0)) == 45


def test_a_field_may_not_have_the_name_of_an_earlier_method(square):
    class Box(NamedTuple):
        prism_volume: float

    with pytest.raises(TypeError, match=r"method Square\.prism_volume .* field Box\.prism_volume"):
        record(Box)


def test_a_method_may_not_have_the_name_of_an_earlier_field(square):
    class Cube(NamedTuple):
        def side_length(self): ...

    with pytest.raises(TypeError, match=r"method Cube\.side_length .* field Square\.side_length"):
        record(Cube)


def test_a_method_may_not_have_the_name_of_an_inherited_field():
    class Base(NamedTuple):
        perimeter: float

    class Derived(Base):
        def perimeter(self): ...

    with pytest.raises(TypeError, match="would hide the field"):
        record(Derived)
    assert "perimeter" not in compiler._fields


@pytest.mark.parametrize(
    "method",
    [lambda self: 0, lambda self, depth: 0, lambda self, height=1.0: 0, lambda self, *height: 0],
)
def test_methods_of_one_name_must_have_the_same_parameters(square, method):
    class Other(NamedTuple):
        prism_volume = method

    with pytest.raises(TypeError, match=r"Other\.prism_volume and Square\.prism_volume have diff"):
        record(Other)
