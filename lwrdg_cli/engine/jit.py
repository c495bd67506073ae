"""JIT compilation of the engine, its on-disk cache, and the threads that run the compiled functions.

`jit_entry_point` marks functions that Python calls, `jit_internal` those that may allocate, and `jit_inline`
the inner loops. Processes that share the cache compile each entry point only once among them.
"""

import gc
import inspect
import logging
import os
import pickle
import sys
import tempfile
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from copy import copy
from functools import cache
from pathlib import Path
from typing import Any, cast

import llvmlite
import llvmlite.binding as llvm
import numba
from numba.core import event
from numba.core.caching import NullCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler, CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher
from numba.extending import models, register_model
from platformdirs import user_cache_path

from lwrdg_cli.engine.cpu_timer import cpu_timer
from lwrdg_cli.file_io import compute_digest

_LOCK_TIMEOUT_SECONDS = 120  # the process that holds a lock may be suspended

log = logging.getLogger(__name__)


class _CodeCache(NullCache):
    """A numba dispatcher's cache: one file per entry point, named by a hash of source, CPU and versions.

    numba's cache misses changes in other source files, can swap the entries of two CPUs that write
    concurrently, and raises on a corrupt file. Here a failure to read or write costs only a compilation.
    """

    def __init__(self, function: Callable[..., object], directory: Path) -> None:
        self._function, self._directory = function, directory

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Return the cached compile result, or None if its file is missing or corrupt."""
        context.refresh()
        try:
            content = zlib.decompress(self._get_path(signature, context).read_bytes())  # checksummed
        except OSError, zlib.error:
            return None
        return CompileResult._rebuild(context, *pickle.loads(content))

    def save_overload(self, signature: Any, result: Any) -> None:
        """Write a compile result, ignoring I/O errors."""
        content = zlib.compress(numba.core.serialize.dumps(result._reduce()), 1)
        # Concurrent writes may interleave. Such a file fails the checksum, and is then rewritten.
        with suppress(OSError):
            self._get_path(signature, result.target_context).write_bytes(content)

    def lock_entry(self, signature: Any, context: Any) -> AbstractContextManager[Any]:
        """Return an inter-process lock if the entry is not cached yet, so that one process compiles it."""
        path = self._get_path(signature, context)
        if path.exists():
            return nullcontext()
        from filelock import FileLock  # slow to import

        return FileLock(path.with_suffix(".lock"), _LOCK_TIMEOUT_SECONDS, fallback_to_soft=False)

    def _get_path(self, signature: Any, context: Any) -> Path:
        source = Path(inspect.getfile(self._function)).read_bytes()
        cpu = context.codegen().magic_tuple()
        key = source, signature, cpu, sys.version, numba.__version__, llvmlite.__version__
        return self._directory / f"{self._function.__name__}-{compute_digest(repr(key))}"


@cache
def get_cache_directory() -> Path | None:
    """Return the cache directory, named by a hash of all engine sources; None if it is not writable."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    root = Path(os.environ.get("NUMBA_CACHE_DIR") or user_cache_path("lwrdg"))
    directory = root / f"engine-{compute_digest(sources)}"
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:
        return None
    return directory


class _SimdCodeLibrary(JITCodeLibrary):
    """Optimises without loop vectorisation and unrolling, which only bloat explicit SIMD code."""

    def _optimize_functions(self, module: Any) -> None:
        """Only shrink the IR. numba runs all O3 function passes here, and again after inlining."""
        module.data_layout = self._codegen._data_layout
        builder = self._codegen._pass_builder()
        for function in module.functions:
            if not function.is_declaration:
                passes = llvm.create_new_function_pass_manager()
                passes.add_sroa_pass()
                passes.add_instruction_combine_pass()
                passes.add_simplify_cfg_pass()
                passes.add_refprune_pass()
                passes.run(function, builder)

    def _optimize_final_module(self) -> None:
        options = llvm.create_pipeline_tuning_options(speed_level=3)
        options.loop_vectorization = options.loop_unrolling = options.slp_vectorization = False
        builder = llvm.create_pass_builder(self._codegen._tm, options)
        passes = builder.getModulePassManager()
        passes.add_refprune_pass()
        passes.run(self._final_module, builder)


class _DeferredCodeLibrary(_SimdCodeLibrary):
    """A function's LLVM IR, left unoptimised until an entry point links it.

    numba would optimise every function with its callees and emit machine code. The split search would then be
    compiled again for each of the nine functions between it and Python.
    """

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True
        self._codegen: Any = copy(self._codegen)
        self._codegen.set_env = lambda name, environment: None  # there is no machine code to patch


class _SimdCompiler(Compiler):
    library_class = _SimdCodeLibrary

    def define_pipelines(self) -> Any:
        self.state.library = self.library_class(self.state.targetctx.codegen(), self.library_class.__name__)
        self.state.library.enable_object_caching()
        return super().define_pipelines()


class _DeferredCompiler(_SimdCompiler):
    library_class = _DeferredCodeLibrary


class _StructArgumentModel(models.TupleModel):
    """Passes a named tuple as one LLVM struct. numba would pass each field of each array on its own.

    With hundreds of arguments in every call, the IR takes longer to build and to optimise.
    """

    def get_argument_type(self) -> Any:
        return self.get_value_type()

    def as_argument(self, builder: Any, value: Any) -> Any:
        return value

    def from_argument(self, builder: Any, value: Any) -> Any:
        return value


@register_model(numba.types.NamedTuple)
def _create_tuple_model(manager: Any, tuple_type: Any) -> Any:
    """Return the data model of a named tuple. Those of other packages keep numba's calling convention."""
    is_own = tuple_type.instance_class.__module__.startswith(__package__)
    return (_StructArgumentModel if is_own else models.TupleModel)(manager, tuple_type)


class _Dispatcher(CPUDispatcher):
    def get_call_template(self, argument_types: Any, keyword_types: Any) -> Any:
        """Type a call from compiled code. numba would specialise the callee for each constant argument."""
        return super().get_call_template(tuple(map(numba.types.unliteral, argument_types)), keyword_types)


class _EntryPointDispatcher(_Dispatcher):
    _cache: Any

    def compile(self, signature: Any) -> Any:
        """Compile `signature`, unless it is cached or another process caches it in the meantime."""
        with global_compiler_lock, ExitStack() as stack:
            if isinstance(self._cache, _CodeCache):
                with suppress(OSError, NotImplementedError):  # a timeout, or a file system without locks
                    stack.enter_context(self._cache.lock_entry(signature, self.targetctx))
            if gc.isenabled():  # collections would take a tenth of the time, and free little
                gc.disable()
                stack.callback(gc.enable)
            stack.enter_context(event.install_listener("numba:compile", _OverloadListener()))
            return super().compile(signature)


class _OverloadListener(event.Listener):
    """Defers numba's own implementations, such as that of `np.empty`, like the internal functions."""

    def on_start(self, compilation: event.Event) -> None:
        dispatcher = compilation.data["dispatcher"]
        if dispatcher.targetoptions.get("no_cpython_wrapper"):
            dispatcher._compiler.pipeline_class = _DeferredCompiler

    def on_end(self, compilation: event.Event) -> None:
        pass


_OPTIONS = {"nopython": True, "nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_INTERNAL = _OPTIONS | {"no_cpython_wrapper": True}
_INLINED = _INTERNAL | {"forceinline": True, "_nrt": False}


def jit_entry_point[Function: Callable[..., object]](
    function: Function, compiler: type = Compiler
) -> Function:
    """Compile a function that Python calls, and cache its machine code on disk."""
    dispatcher = _EntryPointDispatcher(function, targetoptions=_OPTIONS, pipeline_class=compiler)
    if directory := get_cache_directory():
        dispatcher._cache = _CodeCache(function, directory)
    return cast(Function, dispatcher)


def jit_simd_entry_point[Function: Callable[..., object]](function: Function) -> Function:
    """Like `jit_entry_point`, in half the time, for a function whose hot loops are all explicit SIMD."""
    return jit_entry_point(function, _SimdCompiler)


def jit_internal[Function: Callable[..., object]](function: Function) -> Function:
    """Compile a function that only other compiled functions call."""
    return cast(Function, _Dispatcher(function, targetoptions=_INTERNAL, pipeline_class=_DeferredCompiler))


def jit_inline[Function: Callable[..., object]](function: Function) -> Function:
    """Compile an inlined function without reference counting. It must not allocate or return arrays."""
    return cast(Function, _Dispatcher(function, targetoptions=_INLINED, pipeline_class=_DeferredCompiler))


@cache
def _log_compilation() -> None:
    if get_cache_directory():
        log.warning("Compiling the engine for this CPU. That takes up to a minute, once.")
    else:
        log.warning("Compiling the engine. To do so only once, set NUMBA_CACHE_DIR to a writable directory.")


class _CompilationListener(event.Listener):
    def on_start(self, compilation: event.Event) -> None:
        cpu_timer.pause()
        if compilation.data["dispatcher"].py_func.__module__.startswith(__package__):
            _log_compilation()

    def on_end(self, compilation: event.Event) -> None:
        cpu_timer.resume()


event.register("numba:compile", _CompilationListener())


def map_in_threads[Job, Result](
    function: Callable[[Job], Result], jobs: Sequence[Job], n_jobs: int
) -> list[Result]:
    """Return `function(job)` for each job, computed on `n_jobs` threads.

    Compiled functions release the GIL but cannot be interrupted, so jobs must be short for Ctrl-C to work.
    """
    if n_jobs == 1 or len(jobs) < 2:
        return [function(job) for job in jobs]
    with ThreadPoolExecutor(n_jobs) as executor:
        return list(executor.map(function, jobs))


def split_into_blocks(count: int, max_size: int, n_jobs: int) -> list[slice]:
    """Split range(count) into slices of at most `max_size`, enough of them to balance `n_jobs` threads."""
    size = max(1, min(max_size, count if n_jobs == 1 else -(-count // (4 * n_jobs))))
    return [slice(start, min(start + size, count)) for start in range(0, max(count, 1), size)]
