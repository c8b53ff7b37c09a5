"""Runs and cross-compiles any int8 microkernel on any CPU.

An instruction that the CPU lacks becomes a call to an equivalent function in portable LLVM IR.
"""

import re

import llvmlite.binding as llvm
from llvmlite import ir

from tokencut_rt.kernels.cpu.simd import INT8, INT16, INT32, emit_call, emit_shuffle
from tokencut_rt.kernels.cpu.vit import microkernels

TARGETS = {
    "avx512-vnni": ("x86_64-linux-gnu", "znver4", "vpdpbusd\t.*zmm"),
    "avx-vnni": ("x86_64-linux-gnu", "alderlake", "vpdpbusd\t.*ymm"),
    "avx512": ("x86_64-linux-gnu", "skylake-avx512", "vpmaddubsw\t.*zmm"),
    "avx2": ("x86_64-linux-gnu", "znver3", "vpmaddubsw\t.*ymm"),
    "neon-dotprod": ("aarch64-linux-gnu", "cortex-a76", "sdot\t.*16b"),
    "portable": ("x86_64-linux-gnu", "nehalem", "pmaddwd\t"),
}
"""The triple, a CPU and the pattern of the instruction, for each microkernel."""


def install_microkernel(name):
    """Select the microkernel `name`. It must run before the ViT kernels are imported."""
    (microkernel,) = (kernel for kernel in microkernels.MICROKERNELS if kernel.name == name)
    microkernels.select_microkernel = lambda: microkernel
    if not microkernel.is_supported():
        microkernels.emit_call = emit_emulated_call
    from tokencut_rt.kernels.cpu.vit.network import run_tasks

    run_tasks._cache.disable()  # a cached kernel has no LLVM IR


def emit_emulated_call(builder, intrinsic, result_type, *arguments):
    name = intrinsic.replace("llvm.", "emulated.")
    result = emit_call(builder, name, result_type, *arguments)
    function = builder.module.get_global(name)
    if function.is_declaration:
        function.linkage = "linkonce_odr"
        function.attributes.add("noinline")
        body = ir.IRBuilder(function.append_basic_block())
        body.ret(emit_equivalent(body, intrinsic, result_type, *function.args))
    return result


def emit_equivalent(builder, intrinsic, result_type, *operands):
    """Follow the pseudocode of Intel's and Arm's manuals, including `vpmaddubsw`'s saturation."""
    is_dot_product = len(operands) == 3
    is_widening = operands[0].type.element == INT16
    terms_per_lane = 4 if is_dot_product else 2
    count = result_type.count * terms_per_lane
    narrow, wide = ir.VectorType(INT16 if is_widening else INT8, count), ir.VectorType(INT32, count)
    left, right = (builder.bitcast(operand, narrow) for operand in operands[-2:])
    extend_left = builder.sext if is_widening or "sdot" in intrinsic else builder.zext
    products = builder.mul(extend_left(left, wide), builder.sext(right, wide))
    total = operands[0] if is_dot_product else ir.VectorType(INT32, result_type.count)(None)
    for term in range(terms_per_lane):
        total = builder.add(
            total, emit_shuffle(builder, products, range(term, count, terms_per_lane))
        )
    if result_type.element == INT16:
        for operator, limit in ((">", 2**15 - 1), ("<", -(2**15))):
            bound = total.type([limit] * total.type.count)
            total = builder.select(builder.icmp_signed(operator, total, bound), bound, total)
        return builder.trunc(total, result_type)
    return total


def cross_compile(llvm_ir, triple, cpu):
    """Return the assembly of `llvm_ir` for `cpu`, with the emulated instructions made real."""
    llvm_ir = re.sub(
        r"(?ms)^define \w+ ([^\n]*@emulated\.[^\n]*\))[^\n]*\{.*?^\}", r"declare \1", llvm_ir
    )
    llvm_ir = re.sub(r'"target-features"="[^"]*"', '"target-features"=""', llvm_ir)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu, opt=3)
    module = llvm.parse_assembly(llvm_ir.replace("@emulated.", "@llvm."))
    module.triple, module.data_layout = triple, str(machine.target_data)
    return machine.emit_assembly(module)


def find_inner_loops(assembly):
    """Return the text of each basic block that ends with a branch to itself."""
    return [
        match[2] for match in re.finditer(r"(?m)^(\.LBB\w+):\n((?:\t.*\n)*?\t.*\1\n)", assembly)
    ]
