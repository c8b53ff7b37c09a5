// Build the bit-packed affinity graph from keys. The float32 cosines are never stored.

constexpr int TILE_DEPTH = 32;
constexpr int LOADS = TILE * TILE_DEPTH / AFFINITY_THREADS;

// A warp for each key, of all images together. It also clears the counts that pack_affinity adds to.
extern "C" __global__ void measure_keys(const float* keys, float* inverse_norms, int* counts, int total_keys,
                                        int channels) {
    const int key = (blockIdx.x * blockDim.x + threadIdx.x) / 32, lane = threadIdx.x % 32;
    if (key >= total_keys) return;
    float squares = 0;
    for (int channel = lane; channel < channels; channel += 32) {
        const float value = keys[(size_t)key * channels + channel];
        squares += value * value;
    }
    squares = warp_reduce(squares, Sum());
    if (lane == 0) {
        inverse_norms[key] = 1 / sqrtf(squares + 1e-24f);
        counts[key] = 0;
    }
}

__device__ void load_slab(const float* keys, int first_node, int first_channel, int nodes, int channels,
                          float (&slab)[LOADS]) {
    const int channel = first_channel + threadIdx.x % TILE_DEPTH;
#pragma unroll
    for (int load = 0; load < LOADS; ++load) {
        const int node = first_node + threadIdx.x / TILE_DEPTH * LOADS + load;
        slab[load] = node < nodes && channel < channels ? keys[(size_t)node * channels + channel] : 0;
    }
}

// A block for each 64 x 64 tile on or above the diagonal, 4 x 4 cosines for each thread.
extern "C" __global__ void __launch_bounds__(AFFINITY_THREADS)
    pack_affinity(const float* __restrict__ keys, const float* __restrict__ inverse_norms, unsigned* bits, int* counts,
                  int nodes, int channels, float tau) {
    if (blockIdx.x < blockIdx.y) return;
    const int first_row = blockIdx.y * TILE, first_column = blockIdx.x * TILE;
    const int words = (nodes + 31) / 32;
    const size_t image_start = (size_t)blockIdx.z * nodes;
    keys += image_start * channels;
    inverse_norms += image_start;
    counts += image_start;
    bits += image_start * words;

    // The padding spreads the transposing stores over banks and keeps rows 16-byte aligned.
    __shared__ __align__(16) float rows[TILE_DEPTH][TILE + 4];
    __shared__ __align__(16) float columns[TILE_DEPTH][TILE + 4];
    __shared__ bool is_edge[TILE][TILE + 4];
    const int row = threadIdx.x / 16 * 4, column = threadIdx.x % 16 * 4;

    float products[4][4] = {}, next_rows[LOADS], next_columns[LOADS];
    load_slab(keys, first_row, 0, nodes, channels, next_rows);
    load_slab(keys, first_column, 0, nodes, channels, next_columns);
    for (int channel = 0; channel < channels; channel += TILE_DEPTH) {
#pragma unroll
        for (int load = 0; load < LOADS; ++load) {
            const int node = threadIdx.x / TILE_DEPTH * LOADS + load;
            rows[threadIdx.x % TILE_DEPTH][node] = next_rows[load];
            columns[threadIdx.x % TILE_DEPTH][node] = next_columns[load];
        }
        __syncthreads();
        // Prefetch the next slab while this one is multiplied.
        load_slab(keys, first_row, channel + TILE_DEPTH, nodes, channels, next_rows);
        load_slab(keys, first_column, channel + TILE_DEPTH, nodes, channels, next_columns);
#pragma unroll
        for (int depth = 0; depth < TILE_DEPTH; ++depth)
            for (int i = 0; i < 4; ++i)
                for (int j = 0; j < 4; ++j) products[i][j] += rows[depth][row + i] * columns[depth][column + j];
        __syncthreads();
    }

    for (int i = 0; i < 4; ++i)
        for (int j = 0; j < 4; ++j) {
            const int a = first_row + row + i, b = first_column + column + j;
            is_edge[row + i][column + j] =
                a < nodes && b < nodes && products[i][j] * (inverse_norms[a] * inverse_norms[b]) > tau;
        }
    __syncthreads();

    // Half of the threads pack the tile's words, and half those of its transpose.
    const bool is_transposed = threadIdx.x >= 2 * TILE;
    const int local_node = threadIdx.x % TILE, half = threadIdx.x / TILE % 2;
    const int node = (is_transposed ? first_column : first_row) + local_node;
    const int word = (is_transposed ? first_row : first_column) / 32 + half;
    if (node >= nodes || word >= words || (is_transposed && first_row == first_column)) return;
    unsigned packed = 0;
    for (int bit = 0; bit < 32; ++bit)
        packed |= unsigned(is_transposed ? is_edge[half * 32 + bit][local_node] : is_edge[local_node][half * 32 + bit])
                  << bit;
    bits[(size_t)word * nodes + node] = packed;
    atomicAdd(&counts[node], __popc(packed));
}
