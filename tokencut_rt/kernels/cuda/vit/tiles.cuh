// Tiles of float16 in shared memory, and a warp's accumulator.

struct Half {
    unsigned short bits;
};
struct __align__(16) Half8 {
    unsigned pairs[4];
};
struct __align__(16) Float8 {
    float values[8];
};

#define UNROLLED(index, count) _Pragma("unroll") for (int index = 0; index < (count); ++index)

// A tile's row is HEAD_DIM halves, in eight 16-byte chunks. The chunks are XOR-swizzled by row, so
// that ldmatrix reads have no bank conflicts.
__device__ int get_swizzled_offset(int row, int chunk) { return row * HEAD_DIM + (chunk ^ row % 8) * 8; }

// Row indices are clamped to `last_row`.
template <int ROW_COUNT, int THREADS>
__device__ void copy_tile_async(Half* tile, const Half* matrix, int stride, int first_row, int last_row) {
    UNROLLED(round, (ROW_COUNT * 8 + THREADS - 1) / THREADS) {
        const int row = round * (THREADS / 8) + threadIdx.x / 8, chunk = threadIdx.x % 8;
        if (ROW_COUNT * 8 % THREADS == 0 || row < ROW_COUNT)
            cp_async(tile + get_swizzled_offset(row, chunk),
                     matrix + Min()(first_row + row, last_row) * stride + chunk * 8);
    }
}

// The offset that this lane passes to `ldmatrix_x4`, for the 16 x 16 fragment at (`row`, 16 * `slice`).
__device__ int get_a_fragment_offset(int row, int slice) {
    return row * HEAD_DIM + get_swizzled_offset(threadIdx.x % 16, 2 * slice + threadIdx.x % 32 / 16);
}
__device__ int get_b_fragment_offset(int row, int slice) {
    return row * HEAD_DIM +
           get_swizzled_offset(threadIdx.x % 8 + threadIdx.x % 32 / 16 * 8, 2 * slice + threadIdx.x / 8 % 2);
}

// A warp's float32 accumulator, in mma's layout: a lane holds one row of every 8 and two columns of
// every 8. The four lanes of a quad hold the same rows.
template <int ROWS, int COLUMNS> struct Accumulator {
    float fragments[ROWS / 16][COLUMNS / 8][4] = {};

    __device__ float& at(int row, int column) { return fragments[row / 2][column / 2][row % 2 * 2 + column % 2]; }

    // The weights are interleaved so that a lane's eight columns in each 32 are contiguous in memory.
    __device__ Float8 get_float8(int row, int group) {
        Float8 vector;
        UNROLLED(i, 8) vector.values[i] = at(row, 8 * group + i);
        return vector;
    }

    // `a_fragments[i]` holds the `i`th 16 rows, and `b_fragment` 16 columns from `column`.
    __device__ void add(const unsigned (&a_fragments)[ROWS / 16][4], const unsigned (&b_fragment)[4], int column) {
        UNROLLED(i, ROWS / 16) {
            mma_m16n8k16(fragments[i][column / 8], a_fragments[i], b_fragment[0], b_fragment[1]);
            mma_m16n8k16(fragments[i][column / 8 + 1], a_fragments[i], b_fragment[2], b_fragment[3]);
        }
    }
};

template <class Reduction> __device__ float quad_reduce(float value, Reduction reduce) {
    value = reduce(value, __shfl_xor_sync(FULL_WARP_MASK, value, 1));
    return reduce(value, __shfl_xor_sync(FULL_WARP_MASK, value, 2));
}

__device__ Float8 load_floats(const float* source) { return *reinterpret_cast<const Float8*>(source); }
__device__ void store_floats(float* destination, const Float8& vector) {
    *reinterpret_cast<Float8*>(destination) = vector;
}

__device__ void store_halves(Half* destination, const Float8& vector) {
    Half8 halves;
    UNROLLED(i, 4) halves.pairs[i] = pack_halves(vector.values[2 * i], vector.values[2 * i + 1]);
    *reinterpret_cast<Half8*>(destination) = halves;
}
