// The bit matrix: its product with a vector, and the removal of nodes.

constexpr int TABLE_WORDS = 64;

// Rows [first_row, last_row) of the product, by one block. A table holds the 16 subset sums of each
// four entries, so four bits cost one read; a warp reads within 16 floats, free of bank conflicts.
// `output` may be read once this returns.
__device__ void multiply_rows(const unsigned* __restrict__ bits, const float* vector, float* output, int nodes,
                              int first_row, int last_row) {
    __shared__ float subset_sums[TABLE_WORDS * 8][16];
    const int words = (nodes + 31) / 32;
    for (int first_word = 0; first_word < words; first_word += TABLE_WORDS) {
        const int table_words = Min()(TABLE_WORDS, words - first_word);
        FOR_EACH_NODE(entry, table_words * 8 * 16) {
            const int node = first_word * 32 + entry / 16 * 4;
            float sum = 0;
            for (int bit = 0; bit < 4; ++bit)
                if ((entry >> bit & 1) && node + bit < nodes) sum += vector[node + bit];
            subset_sums[entry / 16][entry % 16] = sum;
        }
        __syncthreads();
        for (int row = first_row + threadIdx.x; row < last_row; row += blockDim.x) {
            float sum = first_word ? output[row] : 0;
#pragma unroll 4
            for (int word = 0; word < table_words; ++word) {
                const unsigned packed = bits[(size_t)(first_word + word) * nodes + row];
                float word_sum = 0;
#pragma unroll
                for (int nibble = 0; nibble < 8; ++nibble)
                    word_sum += subset_sums[word * 8 + nibble][packed >> 4 * nibble & 15];
                sum += word_sum;
            }
            output[row] = sum;
        }
        __syncthreads();
    }
}

__device__ void multiply_block_rows(const unsigned* bits, const float* vector, float* output, int nodes) {
    const int first_row = blockIdx.x * blockDim.x;
    multiply_rows(bits, vector, output, nodes, first_row, Min()(nodes, first_row + (int)blockDim.x));
}

// A thread for each row.
extern "C" __global__ void bit_product(const unsigned* bits, const float* vector, float* output, int nodes) {
    multiply_block_rows(bits, vector, output, nodes);
}

// Keep only the edges between the nodes whose bits are set in `node_mask`. A thread for each node.
extern "C" __global__ void isolate_nodes(const unsigned* bits, const unsigned* node_mask, unsigned* output, int* counts,
                                         int nodes) {
    const int node = blockIdx.x * blockDim.x + threadIdx.x;
    if (node >= nodes) return;
    const bool is_kept = node_mask[node / 32] >> node % 32 & 1;
    int count = 0;
    for (int word = 0; word < (nodes + 31) / 32; ++word) {
        const size_t offset = (size_t)word * nodes + node;
        count += __popc(output[offset] = is_kept ? bits[offset] & node_mask[word] : 0);
    }
    counts[node] = count;
}
