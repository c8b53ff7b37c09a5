// Reductions over a block, whose size is a multiple of 32. Every thread gets the result.

constexpr unsigned FULL_WARP_MASK = 0xffffffffu;

#ifndef EMULATED
#define DYNAMIC_SHARED(name) extern __shared__ __align__(128) float name[]
#endif

#define FOR_EACH_NODE(node, count) for (int node = threadIdx.x; node < (count); node += blockDim.x)

// `get_identity` returns a value that does not change a reduction which already includes `element`.
struct Sum {
    template <class T> __device__ T operator()(T a, T b) const { return a + b; }
    template <class T> __device__ T get_identity(T) const { return 0; }
};
struct Min {
    template <class T> __device__ T operator()(T a, T b) const { return a < b ? a : b; }
    template <class T> __device__ T get_identity(T element) const { return element; }
};
struct Max {
    template <class T> __device__ T operator()(T a, T b) const { return a > b ? a : b; }
    template <class T> __device__ T get_identity(T element) const { return element; }
};

template <class T, class Reduction> __device__ T warp_reduce(T value, Reduction reduce) {
    for (int distance = 16; distance > 0; distance /= 2)
        value = reduce(value, __shfl_xor_sync(FULL_WARP_MASK, value, distance));
    return value;
}

// Also a barrier: what any thread wrote before the call, all can read after it.
template <class T, class Reduction> __device__ T block_reduce(T value, Reduction reduce) {
    __shared__ T warp_results[32];
    value = warp_reduce(value, reduce);
    if (threadIdx.x % 32 == 0) warp_results[threadIdx.x / 32] = value;
    __syncthreads();
    const unsigned lane = threadIdx.x % 32;
    value = lane < blockDim.x / 32 ? warp_results[lane] : reduce.get_identity(value);
    __syncthreads();
    return warp_reduce(value, reduce);
}
