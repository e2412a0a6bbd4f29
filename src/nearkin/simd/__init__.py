"""The SIMD vocabulary of the kernels, and their compiler. Only this package knows LLVM."""
