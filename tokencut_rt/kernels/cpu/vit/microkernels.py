"""The int8 dot product and the register tile of each instruction set.

Numba compiles for one CPU per process, so the kernels read `select_microkernel()` as a constant.
"""

import ctypes
import platform
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, reduce

import numba
from llvmlite import ir
from numba.core.cgutils import global_constant
from numba.core.codegen import get_host_cpu_features

from tokencut_rt.kernels.cpu.simd import (
    INT8,
    INT16,
    INT32,
    emit_call,
    emit_load,
    emit_pair_products,
    emit_shuffle,
    emit_splat,
)

_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20  # from Linux's auxvec.h and asm/hwcap.h
_VPMADDWD = {256: "llvm.x86.avx2.pmadd.wd", 512: "llvm.x86.avx512.pmaddw.d.512"}

QuadPairs = Sequence[tuple[ir.Value, ir.Value]]  # registers of input quads and of weight quads


@dataclass(frozen=True)
class Microkernel:
    """Multiplies `tile_rows` rows of signed bytes with two registers of unsigned *input* bytes.

    This base class is the fallback for a CPU without a byte dot product.
    """

    name: str
    cpu_features: tuple[str, ...]  # LLVM's names
    intrinsic: str  # LLVM's name of the multiplication
    register_bits: int
    tile_rows: int  # their accumulators, two per row, use at most half of the registers

    quads_per_step = 1
    min_input = 0  # the input byte that encodes the low end of a range
    max_attention_value = 127  # the largest magnitude of a quantised entry of V

    @property
    def lane_count(self) -> int:
        return 2 * self.register_bits // 32

    def is_supported(self) -> bool:
        return {f"+{feature}" for feature in self.cpu_features} <= set(get_cpu_features())

    def emit_broadcast(self, builder: ir.IRBuilder, quads: ir.Value, index: int) -> ir.Value:
        """Fill a register with the quad at `index` after the pointer `quads`."""
        quad = emit_load(builder, quads, INT32(index), INT32)
        return emit_splat(builder, quad, self.lane_count // 2)

    def emit_step(self, builder: ir.IRBuilder, total: ir.Value, pairs: QuadPairs) -> ir.Value:
        """Add the dot products of up to `quads_per_step` `pairs` to the register `total`."""
        words = ir.VectorType(INT16, 2 * total.type.count)
        unsigned, signed = (builder.bitcast(quads, words) for quads in pairs[0])
        eight = words([8] * words.count)
        for shift in (words(None), eight):  # the odd bytes, then the even bytes
            left, right = builder.shl(unsigned, shift), builder.shl(signed, shift)
            left, right = builder.lshr(left, eight), builder.ashr(right, eight)
            total = builder.add(total, emit_pair_products(builder, left, right))
        return total


class VnniMicrokernel(Microkernel):
    """`vpdpbusd` adds four products to an int32 in one instruction."""

    def emit_step(self, builder: ir.IRBuilder, total: ir.Value, pairs: QuadPairs) -> ir.Value:
        return emit_call(builder, self.intrinsic, total.type, total, *pairs[0])


class SdotMicrokernel(Microkernel):
    """`sdot` is like `vpdpbusd`, but both operands are signed."""

    min_input = -128

    def emit_broadcast(self, builder: ir.IRBuilder, quads: ir.Value, index: int) -> ir.Value:
        """`sdot` can index one lane of a register, so one load serves four rows."""
        register = emit_load(builder, quads, INT32(index // 4 * 4), ir.VectorType(INT32, 4))
        return emit_shuffle(builder, register, [index % 4] * 4)

    def emit_step(self, builder: ir.IRBuilder, total: ir.Value, pairs: QuadPairs) -> ir.Value:
        # LLVM enables the extension only if it recognises the CPU. llvmlite's `add` rejects this key.
        set.add(builder.function.attributes, f'"target-features"="{",".join(get_cpu_features())}"')
        operands = (_emit_as_bytes(builder, quads) for quads in pairs[0])
        return emit_call(builder, self.intrinsic, total.type, total, *operands)


class MaddMicrokernel(Microkernel):
    """`vpmaddubsw` adds two products in an int16, and `vpmaddwd` widens those sums to int32.

    Widening once for two quads takes five instructions instead of six. Each int16 then sums four
    products, and the quantisers bound those four weights so that it cannot saturate.
    """

    quads_per_step = 2
    max_attention_value = 32  # 4 x 255 x 32 < 2**15

    def emit_step(self, builder: ir.IRBuilder, total: ir.Value, pairs: QuadPairs) -> ir.Value:
        words = ir.VectorType(INT16, 2 * total.type.count)
        sums = [
            emit_call(builder, self.intrinsic, words, *(_emit_as_bytes(builder, v) for v in pair))
            for pair in pairs
        ]
        pair_sums, ones = reduce(builder.add, sums), words([1] * words.count)
        if self.register_bits == 256:  # the tile uses all 16 registers
            ones = _emit_memory_operand(builder, ones)
        widening = _VPMADDWD[self.register_bits]
        return builder.add(total, emit_call(builder, widening, total.type, pair_sums, ones))


class _VolatileLoad(ir.LoadInstr):
    def descr(self, buffer: list[str]) -> None:
        super().descr(buffer)
        buffer[-1] = buffer[-1].replace("load", "load volatile", 1)


def _emit_memory_operand(builder: ir.IRBuilder, constant: ir.Constant) -> ir.Value:
    """Load `constant` with a volatile load, which LLVM cannot hoist into a register."""
    name = "tokencut_memory_operand"
    variable = builder.module.globals.get(name) or global_constant(builder, name, constant)
    load = _VolatileLoad(builder.block, variable)
    builder._insert(load)
    return load


def _emit_as_bytes(builder: ir.IRBuilder, quads: ir.Value) -> ir.Value:
    return builder.bitcast(quads, ir.VectorType(INT8, 4 * quads.type.count))


PORTABLE = Microkernel("portable", (), "", 128, 2)
MICROKERNELS = (  # the fastest first
    VnniMicrokernel(
        "avx512-vnni", ("avx512bw", "avx512vnni"), "llvm.x86.avx512.vpdpbusd.512", 512, 8
    ),
    VnniMicrokernel("avx-vnni", ("avx2", "fma", "avxvnni"), "llvm.x86.avx512.vpdpbusd.256", 256, 4),
    MaddMicrokernel("avx512", ("avx512bw",), "llvm.x86.avx512.pmaddubs.w.512", 512, 8),
    MaddMicrokernel("avx2", ("avx2", "fma"), "llvm.x86.avx2.pmadd.ub.sw", 256, 4),
    SdotMicrokernel("neon-dotprod", ("dotprod",), "llvm.aarch64.neon.sdot.v4i32.v16i8", 128, 8),
    PORTABLE,
)


def get_cpu_features() -> list[str]:
    """Return LLVM's flags, such as "+avx2", from `NUMBA_CPU_FEATURES` or else from the CPU."""
    flags = numba.config.CPU_FEATURES
    if flags is None:
        flags = get_host_cpu_features() + (",+dotprod" if _has_arm_dot_product() else "")
    return [flag for flag in flags.split(",") if flag]


def _has_arm_dot_product() -> bool:
    """Ask the operating system, because LLVM omits this feature from the host's list."""
    if platform.machine() not in ("aarch64", "arm64"):
        return False
    return sys.platform == "darwin" or bool(ctypes.CDLL(None).getauxval(_AT_HWCAP) & _HWCAP_ASIMDDP)


@cache
def select_microkernel() -> Microkernel:
    return next(kernel for kernel in MICROKERNELS if kernel.is_supported())
