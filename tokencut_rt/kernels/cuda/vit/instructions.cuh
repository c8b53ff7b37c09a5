// PTX wrappers, for compute capability 7.5 and later. The emulator in the tests replaces them.

#ifndef EMULATED

__device__ unsigned get_shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Load four 8 x 8 matrices. Each lane passes the address of one of their 32 rows.
__device__ void ldmatrix_x4(unsigned (&destination)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(destination[0]), "=r"(destination[1]), "=r"(destination[2]), "=r"(destination[3])
                 : "r"(get_shared_address(row))
                 : "memory");
}
__device__ void ldmatrix_x4_trans(unsigned (&destination)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(destination[0]), "=r"(destination[1]), "=r"(destination[2]), "=r"(destination[3])
                 : "r"(get_shared_address(row))
                 : "memory");
}

#if __CUDA_ARCH__ >= 800 && !defined(TURING_INSTRUCTIONS)

// Copy 16 bytes from global to shared memory.
__device__ void cp_async(void* destination, const void* source) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(get_shared_address(destination)), "l"(source)
                 : "memory");
}
__device__ void cp_async_commit_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> __device__ void cp_async_wait_group() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// accumulator (16 x 8, float32) += a (16 x 16, float16) x b (16 x 8, float16).
__device__ void mma_m16n8k16(float (&accumulator)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(accumulator[0]), "+f"(accumulator[1]), "+f"(accumulator[2]), "+f"(accumulator[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ unsigned pack_halves(float first, float second) {
    unsigned packed;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(second), "f"(first));
    return packed;
}

#else  // Turing has no asynchronous copy, and only half as wide an mma and conversion.

__device__ void cp_async(void* destination, const void* source) {
    *static_cast<uint4*>(destination) = __ldcg(static_cast<const uint4*>(source));
}
__device__ void cp_async_commit_group() {}
template <int PENDING> __device__ void cp_async_wait_group() {}

__device__ void mma_m16n8k8(float (&accumulator)[4], unsigned a0, unsigned a1, unsigned b) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(accumulator[0]), "+f"(accumulator[1]), "+f"(accumulator[2]), "+f"(accumulator[3])
        : "r"(a0), "r"(a1), "r"(b));
}
__device__ void mma_m16n8k16(float (&accumulator)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    mma_m16n8k8(accumulator, a[0], a[1], b0);
    mma_m16n8k8(accumulator, a[2], a[3], b1);
}

__device__ unsigned pack_halves(float first, float second) {
    unsigned packed;
    asm("{ .reg .f16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2; mov.b32 %0, {low, high}; }"
        : "=r"(packed)
        : "f"(first), "f"(second));
    return packed;
}

#endif

// 2 to the power of `exponent`, without exp2f's extra instructions for subnormal results.
__device__ float ex2_approx(float exponent) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

// From compute capability 9.0, a kernel may start before its predecessor ends. Until it has called
// `griddepcontrol_wait`, it may read only the weights, and write only shared memory.
__device__ void griddepcontrol_wait() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
__device__ void griddepcontrol_launch_dependents() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

#endif
