"""All use of numba's private classes. `jit` imports this module only on the numba releases that it lists.

numba optimizes each function and generates machine code for it, then repeats both steps inside each caller. Here a
helper stays as LLVM IR, and only the kernel that links it is optimized.
"""

import logging
import pickle
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from graphlib import TopologicalSorter
from types import SimpleNamespace
from typing import Any, cast

import numba
from numba.core.caching import FunctionCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher, cpu_target
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

log = logging.getLogger(__name__)

_llvm_attributes: dict[str, tuple[str, ...]] = {}


def create_kernel(function: Callable[..., Any], options: dict[str, Any], *, is_cached: bool) -> Any:
    """Return the dispatcher of an entry point."""
    kernel: Any = _KernelDispatcher(
        function, targetoptions=options | {"nopython": True}, pipeline_class=_KernelCompiler
    )
    if is_cached:
        try:
            kernel._cache = _VerifiedCache(function)
        except RuntimeError:
            _warn_cache_failure("no writable directory")
    return kernel


def create_helper(
    function: Callable[..., Any], options: dict[str, Any], llvm_attributes: tuple[str, ...], *, allocates: bool
) -> Any:
    """Return the dispatcher of a function that is only linked into kernels. From Python it runs uncompiled."""
    _llvm_attributes[function.__qualname__] = llvm_attributes
    helper_options = {"nopython": True, "no_cpython_wrapper": True, "_nrt": allocates}
    return _HelperDispatcher(function, targetoptions=options | helper_options)


class _HelperLibrary(JITCodeLibrary):
    """LLVM IR that is never compiled on its own."""

    def add_ir_module(self, module: Any) -> None:
        for function in module.functions:
            if function.blocks:
                for attribute in _llvm_attributes.get(self.name, ()):
                    function.attributes.add(attribute)
        super().add_ir_module(module)

    def add_llvm_module(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout
        self._final_module.link_in(module)

    def finalize(self) -> None:
        self._finalized = True

    def _get_module_for_linking(self) -> Any:
        """Link the dependencies in for callers outside permscreen, which reuse numba's own functions (`np.empty`)."""
        module = super()._get_module_for_linking()
        if cast(Any, self._codegen)._library_class is not _HelperLibrary:
            module = module.clone()
            for library in dict.fromkeys(self._linking_libraries):
                module.link_in(library._get_module_for_linking(), preserve=True)
        return module

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0

    @property
    def codegen(self) -> Any:
        return SimpleNamespace(set_env=lambda *_: None) if self._finalized else self._codegen


class _KernelLibrary(JITCodeLibrary):
    def finalize(self) -> None:
        """Link each helper after all its callers, since the linker takes only symbols that are already referenced."""
        callees: dict[Any, list[Any]] = {}
        pending: list[Any] = [self]
        while pending:
            library = pending.pop()
            if library not in callees:
                callees[library] = library._linking_libraries
                pending += callees[library]
        self._linking_libraries = list(TopologicalSorter(callees).static_order())[-2::-1]
        super().finalize()


@contextmanager
def _use_library_class(library_class: type) -> Iterator[None]:
    codegen = cpu_target.target_context.codegen()
    with global_compiler_lock:
        previous_class = codegen._library_class
        codegen._library_class = library_class
        try:
            yield
        finally:
            codegen._library_class = previous_class


class _KernelCompiler(Compiler):
    def compile_extra(self, function: Callable[..., Any]) -> Any:
        self.state.library = _KernelLibrary(self.state.targetctx.codegen(), function.__name__)
        self.state.library.enable_object_caching()
        with _use_library_class(_HelperLibrary):
            return super().compile_extra(function)


class _KernelDispatcher(CPUDispatcher):
    def compile(self, signature: Any) -> Any:
        with _use_library_class(JITCodeLibrary):  # the caller may be another kernel that is being compiled
            return super().compile(signature)


class _HelperDispatcher(CPUDispatcher):
    def get_call_template(self, args: Any, kws: Any) -> Any:
        """Compile one specialization for all values of a constant argument."""
        return super().get_call_template([numba.types.unliteral(argument) for argument in args], kws)

    def __call__(self, *args: Any) -> Any:
        return self.py_func(*args)


class _VerifiedCache(FunctionCache):
    """A cache in which a corrupt entry is a miss, and a failed write is not an error."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        rtsys.initialize(context)  # numba's `context.refresh()` would import everything that it can compile
        key = self._index_key(signature, context.codegen())
        try:
            checksum, payload = self._cache_file.load(key) or (None, b"")
        except Exception:  # unpickling corrupt bytes can raise any exception
            self._write_safely(self.flush)
            return None
        if checksum != zlib.crc32(payload):
            return None
        result = self._impl.rebuild(context, pickle.loads(payload))
        # Two jobs that compile at once can leave the index of one beside the code of the other.
        return result if result.signature.args == tuple(signature) else None

    def save_overload(self, signature: Any, result: Any) -> None:
        if self._impl.check_cachable(result):
            key = self._index_key(signature, result.codegen)
            payload = dumps(self._impl.reduce(result))
            self._write_safely(lambda: self._cache_file.save(key, (zlib.crc32(payload), payload)))

    def _write_safely(self, write: Callable[[], None]) -> None:
        try:
            self._impl.locator.ensure_cache_path()
            write()
        except Exception as error:  # a full disk, or a corrupt index that could not be replaced
            _warn_cache_failure(getattr(error, "strerror", None) or type(error).__name__)


@cache
def _warn_cache_failure(cause: str) -> None:
    log.warning(
        f"The kernel cache cannot be written ({cause}), so each run compiles again. "
        "Set NUMBA_CACHE_DIR to another directory."
    )
