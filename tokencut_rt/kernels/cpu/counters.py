"""Atomic counters that synchronise a kernel's threads. Each is an int64 array of one element."""

from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from tokencut_rt.kernels.cpu.jit import compile_subroutine

_Lowering = tuple[Signature, Callable[..., ir.Value]]
_sched_yield = types.ExternalFunction("sched_yield", types.intc())


def _build_intrinsic(counter: types.Array, emit: Callable[..., ir.Value]) -> _Lowering:
    """Define an int64 intrinsic whose code is `emit(builder, address of the counter)`."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        return emit(builder, context.make_array(counter)(context, builder, values[0]).data)

    return types.int64(counter), generate_code


@intrinsic
def fetch_and_increment(typing: Context, counter: types.Array) -> _Lowering:
    """Add 1 with acquire-release ordering, and return the previous count."""
    operand = ir.IntType(64)(1)
    return _build_intrinsic(counter, lambda b, ptr: b.atomic_rmw("add", ptr, operand, "acq_rel"))


@intrinsic
def _load_acquire(typing: Context, counter: types.Array) -> _Lowering:
    return _build_intrinsic(
        counter, lambda builder, pointer: builder.load_atomic(pointer, "acquire", 8)
    )


@compile_subroutine
def wait_for_count(counter: np.ndarray, count: int) -> None:
    """Spin until `counter` reaches `count`, yielding the core in case the awaited thread needs it."""
    while _load_acquire(counter) < count:
        _sched_yield()
