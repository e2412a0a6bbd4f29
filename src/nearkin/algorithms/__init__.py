"""The search algorithms, each an immutable structure over a fixed block of rows.

`base` has the interface and the driver, `registry` the list of algorithms, and `config` builds the
one that an index asks for. Each algorithm has a package, with its class in ``algorithm.py``.
"""
