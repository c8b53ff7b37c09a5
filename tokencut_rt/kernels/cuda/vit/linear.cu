// A ViT's linear layers, fused with the operations around them. A block computes ROWS x COLUMNS outputs.
//
// The tokens are kept in float32, with a float16 copy that the next layer multiplies. A layer norm
// is folded into that layer's weights, except for the division by each token's standard deviation.
// For that, the preceding layer stores the sum and the sum of squares of every 32 channels.

constexpr int THREADS = ROWS / WARP_ROWS * (COLUMNS / WARP_COLUMNS) * 32;
constexpr int THREAD_ROWS = WARP_ROWS / 8, GROUPS = WARP_COLUMNS / 32;
using WarpAccumulator = Accumulator<WARP_ROWS, WARP_COLUMNS>;

struct __align__(8) Moments {
    float sum, squares;
};

__device__ int get_warp_row() { return threadIdx.x / 32 / (COLUMNS / WARP_COLUMNS) * WARP_ROWS; }
__device__ int get_warp_column() { return threadIdx.x / 32 % (COLUMNS / WARP_COLUMNS) * WARP_COLUMNS; }
__device__ int get_thread_row(int row) { return blockIdx.y * ROWS + get_warp_row() + 8 * row + threadIdx.x % 32 / 4; }
__device__ int get_thread_column(int group) {
    return blockIdx.x * COLUMNS + get_warp_column() + 32 * group + threadIdx.x % 4 * 8;
}

// Add inputs x transpose(weights) to `accumulator`. `run_prologue` overlaps the first tile copies.
template <class Prologue>
__device__ void accumulate_gemm(WarpAccumulator& accumulator, const Half* inputs, const Half* weights, int row_count,
                                int input_width, Prologue run_prologue) {
    DYNAMIC_SHARED(shared);
    const int steps = input_width / HEAD_DIM;
    const auto get_stage = [&](int step) {
        return reinterpret_cast<Half*>(shared) + step % STAGE_COUNT * (ROWS + COLUMNS) * HEAD_DIM;
    };
    const auto prefetch_weights = [&](int step) {
        const Half* block_weights = weights + blockIdx.x * COLUMNS * input_width + step * HEAD_DIM;
        if (step < steps)
            copy_tile_async<COLUMNS, THREADS>(get_stage(step) + ROWS * HEAD_DIM, block_weights, input_width, 0,
                                              COLUMNS);
    };
    const auto prefetch_inputs = [&](int step) {
        if (step < steps)
            copy_tile_async<ROWS, THREADS>(get_stage(step), inputs + step * HEAD_DIM, input_width, blockIdx.y * ROWS,
                                           row_count - 1);
        cp_async_commit_group();
    };

    UNROLLED(step, STAGE_COUNT - 1) prefetch_weights(step);
    griddepcontrol_wait();
    UNROLLED(step, STAGE_COUNT - 1) prefetch_inputs(step);
    run_prologue();
    for (int step = 0; step < steps; ++step) {
        cp_async_wait_group<STAGE_COUNT - 2>();
        __syncthreads();
        prefetch_weights(step + STAGE_COUNT - 1);
        prefetch_inputs(step + STAGE_COUNT - 1);
        const Half* tile = get_stage(step);
        UNROLLED(slice, HEAD_DIM / 16) {
            unsigned a_fragments[WARP_ROWS / 16][4], b_fragments[WARP_COLUMNS / 16][4];
            UNROLLED(i, WARP_ROWS / 16)
                ldmatrix_x4(a_fragments[i], tile + get_a_fragment_offset(get_warp_row() + 16 * i, slice));
            UNROLLED(j, WARP_COLUMNS / 16)
                ldmatrix_x4(b_fragments[j], tile + get_b_fragment_offset(ROWS + get_warp_column() + 16 * j, slice));
            UNROLLED(j, WARP_COLUMNS / 16) accumulator.add(a_fragments, b_fragments[j], 16 * j);
        }
    }
    griddepcontrol_launch_dependents();
}

// Apply a layer norm and a linear layer. `store` receives a row, a column and eight outputs.
template <class Store>
__device__ void apply_norm_and_linear(const Half* tokens, const Moments* moments, const Half* weights,
                                      const float* bias, int row_count, int width, float epsilon, Store store) {
    WarpAccumulator accumulator;
    float scales[THREAD_ROWS];
    accumulate_gemm(accumulator, tokens, weights, row_count, width, [&] {
        float sum[THREAD_ROWS] = {}, squares[THREAD_ROWS] = {};
#pragma unroll 3
        for (int group = 0; group < width / 32; group += 4)
            UNROLLED(row, THREAD_ROWS) {
                const Moments group_moments =
                    moments[Min()(get_thread_row(row), row_count - 1) * (width / 32) + group + threadIdx.x % 4];
                sum[row] += group_moments.sum, squares[row] += group_moments.squares;
            }
        const float inverse_width = 1.f / width;
        UNROLLED(row, THREAD_ROWS) {
            const float mean = quad_reduce(sum[row], Sum()) * inverse_width;
            scales[row] = rsqrtf(fmaxf(quad_reduce(squares[row], Sum()) * inverse_width - mean * mean, 0) + epsilon);
        }
    });
    UNROLLED(group, GROUPS) {
        const Float8 bias_values = load_floats(bias + get_thread_column(group));
        UNROLLED(row, THREAD_ROWS) {
            Float8 outputs = accumulator.get_float8(row, group);
            UNROLLED(i, 8) outputs.values[i] = outputs.values[i] * scales[row] + bias_values.values[i];
            if (get_thread_row(row) < row_count) store(get_thread_row(row), get_thread_column(group), outputs);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    norm_linear(const Half* tokens, const Moments* moments, const Half* weights, const float* bias, int row_count,
                int width, float epsilon, Half* output, int with_gelu) {
    apply_norm_and_linear(tokens, moments, weights, bias, row_count, width, epsilon,
                          [=](int row, int column, Float8 outputs) {
                              if (with_gelu)
                                  UNROLLED(i, 8)
                                      outputs.values[i] *= 0.5f + 0.5f * erff(outputs.values[i] * 0.70710678f);
                              store_halves(output + row * gridDim.x * COLUMNS + column, outputs);
                          });
}

// Write float32 keys, without the first `prefix_count` of each image's `token_count` tokens.
extern "C" __global__ void __launch_bounds__(THREADS)
    norm_linear_keys(const Half* tokens, const Moments* moments, const Half* weights, const float* bias, int row_count,
                     int width, float epsilon, float* keys, int token_count, int prefix_count) {
    apply_norm_and_linear(
        tokens, moments, weights, bias, row_count, width, epsilon, [=](int row, int column, Float8 outputs) {
            if (row % token_count >= prefix_count)
                store_floats(keys + (row - (row / token_count + 1) * prefix_count) * width + column, outputs);
        });
}

// Add a linear layer's outputs to the residual stream, and update its float16 copy and moments.
extern "C" __global__ void __launch_bounds__(THREADS)
    linear_add(const Half* inputs, const Half* weights, const float* bias, int row_count, int input_width,
               float* tokens, Half* half_tokens, Moments* moments) {
    const int width = gridDim.x * COLUMNS;
    WarpAccumulator accumulator;
    accumulate_gemm(accumulator, inputs, weights, row_count, input_width, [&] {
        UNROLLED(group, GROUPS) {
            const Float8 bias_values = load_floats(bias + get_thread_column(group));
            UNROLLED(row, THREAD_ROWS)
                if (get_thread_row(row) < row_count) {
                    const Float8 residual =
                        load_floats(tokens + get_thread_row(row) * width + get_thread_column(group));
                    UNROLLED(i, 8) accumulator.at(row, 8 * group + i) = residual.values[i] + bias_values.values[i];
                }
        }
    });
    UNROLLED(row, THREAD_ROWS)
        UNROLLED(group, GROUPS) {
            const Float8 outputs = accumulator.get_float8(row, group);
            float sum = 0, squares = 0;
            UNROLLED(i, 8) sum += outputs.values[i], squares += outputs.values[i] * outputs.values[i];
            const Moments group_moments = {quad_reduce(sum, Sum()), quad_reduce(squares, Sum())};
            if (get_thread_row(row) < row_count) {
                const int offset = get_thread_row(row) * width + get_thread_column(group);
                store_floats(tokens + offset, outputs);
                store_halves(half_tokens + offset, outputs);
                if (threadIdx.x % 4 == 0) moments[offset / 32] = group_moments;
            }
        }
}
