"""The benchmarks. Each module lists its suites in ``SUITES``, but for `gpu`, which runs alone."""
