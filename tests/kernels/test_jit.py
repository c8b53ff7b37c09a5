"""The disk cache of the CPU kernels."""

import numba

from tokencut_rt.kernels.cpu.jit import compile_kernel


def add_one(value):
    return value + 1


def test_cached_code_is_loaded_only_for_the_same_cache_key(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    kernels = [compile_kernel(add_one, cache_key) for cache_key in ("old", "new", "old")]
    assert [kernel(1) for kernel in kernels] == [2, 2, 2]
    assert [len(kernel.stats.cache_hits) for kernel in kernels] == [0, 0, 1]
