"""Compilation, caching and threading of the CPU kernels."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any, TypeVar

import numba
from numba.core.base import BaseContext
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

from tokencut_rt.host import get_cache_directory

Result = TypeVar("Result")
Kernel = Callable[..., Any]  # a Numba dispatcher, whose argument types are inferred at each call


def compile_kernel(function: Kernel, cache_key: object = None, **options: bool) -> Kernel:
    """Compile `function` at its first call, and cache the machine code on disk.

    Numba writes beside the source or under the home directory. Where both are read-only, as in many
    containers, the code goes to this package's cache directory. Numba only checks whether the file of
    `function` has changed, so `cache_key` must cover any other code that it inlines, except simd.py.
    """
    dispatcher = numba.njit(function, nogil=True, error_model="numpy", **options)
    for cache_context in (nullcontext, _set_numba_cache_directory):
        with suppress(RuntimeError), cache_context():  # raised if no directory is writable
            dispatcher._cache = _FastLoadCache(function, (hash_sources("simd.py"), cache_key))
            break
    return dispatcher


@cache
def hash_sources(*patterns: str) -> str:
    """Hash the files that match the glob `patterns`, which are relative to this directory."""
    paths = [path for pattern in patterns for path in sorted(Path(__file__).parent.glob(pattern))]
    return sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


class _FastLoadCache(FunctionCache):
    """Loads a kernel with only Numba's runtime initialised, which saves half a second."""

    def __init__(self, function: Kernel, extra_key: object) -> None:
        super().__init__(function)
        self._extra_key = extra_key

    def _index_key(self, signature: object, codegen: object) -> tuple[object, ...]:
        return (*super()._index_key(signature, codegen), self._extra_key)

    def load_overload(self, signature: object, context: BaseContext) -> object:
        rtsys.initialize(context)
        with suppress(Exception):  # the method is private to Numba; the public one is the fallback
            return self._load_overload(signature, context)
        return super().load_overload(signature, context)


def compile_subroutine(function: Kernel) -> Kernel:
    """Compile a function that only kernels call. Omitting the Python wrappers compiles faster."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return numba.njit(function, error_model="numpy", **options)


@contextmanager
def _set_numba_cache_directory() -> Iterator[None]:
    """Set Numba's process-wide cache directory, and restore it for the host program's kernels."""
    previous_directory = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(get_cache_directory() / "numba")
    try:
        yield
    finally:
        numba.config.CACHE_DIR = previous_directory


def run_shards(function: Callable[..., Result], shard_count: int, *args: object) -> list[Result]:
    """Call `function(*args, shard_index, shard_count)` for each shard, each in its own thread.

    Numba's and BLAS's thread pools are avoided: they busy-wait on cores that the engine needs next.
    """
    if shard_count == 1:
        return [function(*args, 0, 1)]
    with ThreadPoolExecutor(shard_count - 1, thread_name_prefix="tokencut-kernel") as pool:
        futures = [pool.submit(function, *args, i, shard_count) for i in range(1, shard_count)]
        return [function(*args, 0, shard_count), *(future.result() for future in futures)]
