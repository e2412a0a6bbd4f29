"""k-nearest neighbours: exact by default, and faster than the C++ libraries on large batches."""

import lazy_loader

__version__ = "0.3.0"

# The public names are listed in __init__.pyi, and each is imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__.remove("distributed")  # It needs an extra, and would hide Dask's own module.


def _unpickle(name: str, state: dict[str, object] | None = None) -> object:
    """Make an object by its stored name. Every pickle names this function, so it never moves."""
    from nearkin.storage.objects import unpickle

    return unpickle(name, state)
