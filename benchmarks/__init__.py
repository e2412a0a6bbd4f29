"""nearkin beside its peers, with its answers checked. Run ``python -m benchmarks --help``."""
