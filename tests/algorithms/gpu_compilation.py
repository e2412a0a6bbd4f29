"""Compiles the GPU kernel as `launch_filter` would have it compiled, with no card at hand."""

import re
import subprocess
import tempfile
from collections import defaultdict

import numpy as np


def launches():
    """Give the kernel, and the arguments of launches on runs of several starts and sizes."""
    import torch

    from nearkin.algorithms.gpu import filter_kernel
    from nearkin.algorithms.gpu.float16_codes import Float16Codes
    from nearkin.algorithms.gpu.shortlists import Shortlists

    kernel, calls = filter_kernel.filter_tiles, []
    filter_kernel.filter_tiles = defaultdict(lambda: lambda *args, **_: calls.append(args))
    codes = Float16Codes(torch.zeros(99, 384).half(), *(torch.zeros(99) for _ in range(3)))
    for first, size in np.ndindex(18, 17):
        queries = codes._replace(values=codes.values[: size + 1])
        run = codes.values[first : first + size + 1]
        lists = Shortlists.empty(size + 1, 1 + 10 * size, "cpu")
        filter_kernel.launch_filter(queries, run, codes, first, lists)
    return kernel, calls


def main():
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import create_function_from_signature

    from nearkin.algorithms.gpu.filter_kernel import launch_options

    kernel, calls = launches()
    for capability in 80, 86, 89, 90, 100, 120:
        options = launch_options(capability // 10)
        target = GPUTarget("cuda", capability, 32)
        backend = triton.compiler.make_backend(target)
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        variants = {tuple(bind(*arguments)[1]) for arguments in calls}
        _, signature, constants, attributes = kernel._pack_args(backend, options, *bind(*calls[0]))
        source = triton.compiler.ASTSource(kernel, signature, constants, attributes)
        compiled = triton.compile(source, target, options)
        with tempfile.NamedTemporaryFile() as binary:
            binary.write(compiled.asm["cubin"])
            binary.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.name]
            stack = re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1]
        instruction = re.search(r"wgmma|tcgen05\.mma|mma\.sync", compiled.asm["ptx"])[0]
        print(f"sm_{capability}: {len(variants)} kernel, {instruction}, {stack} bytes of stack")
