"""Numba's compiler pipeline, without the work that kernels do not need.

Numba optimises every function three times and makes machine code for it, even if it is only ever
inlined. Here, as in a C compiler, a kernel and all that it inlines are optimised together, once.
Numba's two earlier rounds serve to remove reference counts, and kernels have none.
"""

import gc
from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.typed_passes import NopythonRewrites


class _KernelLibrary(JITCodeLibrary):
    """The LLVM code of a kernel."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        passes, builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, builder)


class _InlinedLibrary(_KernelLibrary):
    """The LLVM code of a helper, which is only linked into its callers."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class KernelCompiler(Compiler):
    """Compiles a kernel for one signature. Numba calls it under its compiler lock."""

    _library_class = _KernelLibrary

    def define_pipelines(self) -> Any:
        (pipeline,) = super().define_pipelines()
        # That pass fuses array expressions, which would allocate.
        pipeline.passes = [one for one in pipeline.passes if one[0] is not NopythonRewrites]
        pipeline.finalize()
        return [pipeline]

    def compile_extra(self, function: Any) -> Any:
        state = self.state
        state.library = self._library_class(state.targetctx.codegen(), function.__qualname__)
        state.library.enable_object_caching()
        # The garbage collector would go through the compiler's many objects again and again.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            result = super().compile_extra(function)
        finally:
            if was_collecting:
                gc.enable()
        # These hold all of the intermediate code, which would stay in memory until the exit.
        result.fndesc.typemap = result.fndesc.calltypes = None
        return result._replace(type_annotation=None, metadata={}, call_helper=None)


class InlinedCompiler(KernelCompiler):
    """Compiles a helper for one signature, as far as LLVM code."""

    _library_class = _InlinedLibrary

    def compile_extra(self, function: Any) -> Any:
        self.state.flags.no_compile = True
        result = super().compile_extra(function)
        # Numba finds a helper's code by its entry point, which must be a built-in function of its
        # own. Python never calls it.
        entry_point = object().__dir__
        self.state.targetctx.insert_user_function(entry_point, result.fndesc, [result.library])
        return result._replace(entry_point=entry_point)
