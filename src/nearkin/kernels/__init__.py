"""What kernels are made of: SIMD values, the top-k collector, threads and the compile cache."""
