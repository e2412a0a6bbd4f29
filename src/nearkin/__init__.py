"""k-nearest neighbours: exact by default, and faster than the C++ libraries."""

import lazy_loader

__version__ = "0.1.0"

# The public names are listed in __init__.pyi, and each is imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__.remove("distributed")  # It needs an extra, and would hide Dask's own module.
