// Attention with an online softmax (FlashAttention-2: Dao, 2023), for heads of HEAD_DIM channels. A
// block computes ROWS queries of one head. When there are too few queries to fill the GPU, each
// query's keys are divided among KEY_SPLITS warps.

constexpr int QUERY_WARPS = ROWS / WARP_ROWS, THREADS = QUERY_WARPS * KEY_SPLITS * 32;
constexpr int THREAD_ROWS = WARP_ROWS / 8;
constexpr int WARP_KEYS = 64, STEP_KEYS = KEY_SPLITS * WARP_KEYS;
constexpr float LOGIT_TO_LOG2 = 1.44269504f / 8;  // log2(e) / sqrt(HEAD_DIM)
constexpr float MASKED_LOGIT = -1e30f;

// For each of a thread's rows: the maximum logit so far, and the sums of exp(logit - maximum).
struct OnlineSoftmax {
    Accumulator<WARP_ROWS, HEAD_DIM> values;
    float row_max[THREAD_ROWS], row_sum[THREAD_ROWS] = {};

    __device__ OnlineSoftmax() {
        UNROLLED(row, THREAD_ROWS) row_max[row] = MASKED_LOGIT;
    }

    __device__ void update_row_max(int row, float logit) {
        const float new_max = fmaxf(row_max[row], logit),
                    rescale_factor = ex2_approx((row_max[row] - new_max) * LOGIT_TO_LOG2);
        row_max[row] = new_max, row_sum[row] *= rescale_factor;
        UNROLLED(column, HEAD_DIM / 4) values.at(row, column) *= rescale_factor;
    }
};

// Accumulate a tile of keys and values into `softmax`. Keys from `key_count` on are masked.
__device__ void accumulate_attention(OnlineSoftmax& softmax,
                                     const unsigned (&queries)[HEAD_DIM / 16][WARP_ROWS / 16][4], const Half* keys,
                                     const Half* values, int key_count) {
    Accumulator<WARP_ROWS, WARP_KEYS> logits;
    unsigned b_fragment[4];
    UNROLLED(slice, HEAD_DIM / 16)
        UNROLLED(j, WARP_KEYS / 16) {
            ldmatrix_x4(b_fragment, keys + get_b_fragment_offset(16 * j, slice));
            logits.add(queries[slice], b_fragment, 16 * j);
        }
    if (key_count < WARP_KEYS)
        UNROLLED(row, THREAD_ROWS)
            UNROLLED(column, WARP_KEYS / 4)
                if (column / 2 * 8 + int(threadIdx.x % 4) * 2 + column % 2 >= key_count)
                    logits.at(row, column) = MASKED_LOGIT;

    UNROLLED(row, THREAD_ROWS) {
        float tile_max = MASKED_LOGIT;
        UNROLLED(column, WARP_KEYS / 4) tile_max = fmaxf(tile_max, logits.at(row, column));
        softmax.update_row_max(row, quad_reduce(tile_max, Max()));
        const float offset = softmax.row_max[row] * LOGIT_TO_LOG2;
        UNROLLED(column, WARP_KEYS / 4)
            softmax.row_sum[row] += logits.at(row, column) = ex2_approx(logits.at(row, column) * LOGIT_TO_LOG2 - offset);
    }

    UNROLLED(j, WARP_KEYS / 16) {
        unsigned probabilities[WARP_ROWS / 16][4];
        UNROLLED(row, THREAD_ROWS)
            UNROLLED(half, 2)
                probabilities[row / 2][row % 2 + 2 * half] =
                    pack_halves(logits.at(row, 4 * j + 2 * half), logits.at(row, 4 * j + 2 * half + 1));
        UNROLLED(slice, HEAD_DIM / 16) {
            ldmatrix_x4_trans(b_fragment, values + get_a_fragment_offset(16 * j, slice));
            softmax.values.add(probabilities, b_fragment, 16 * slice);
        }
    }
}

// Merge the partial results of all key splits into the warps of split 0.
__device__ void merge_key_splits(OnlineSoftmax& softmax, float* shared) {
    constexpr int LANES = QUERY_WARPS * 32;
    const auto get_slot = [&](int split, int row, int column) -> float& {
        return shared[(((split - 1) * THREAD_ROWS + row) * (HEAD_DIM / 4 + 2) + column) * LANES + threadIdx.x % LANES];
    };
    const int split_index = threadIdx.x / LANES;
    __syncthreads();
    if (split_index)
        UNROLLED(row, THREAD_ROWS) {
            get_slot(split_index, row, 0) = softmax.row_max[row], get_slot(split_index, row, 1) = softmax.row_sum[row];
            UNROLLED(column, HEAD_DIM / 4) get_slot(split_index, row, 2 + column) = softmax.values.at(row, column);
        }
    __syncthreads();
    if (!split_index)
        UNROLLED(other, KEY_SPLITS - 1)
            UNROLLED(row, THREAD_ROWS) {
                const float row_max = get_slot(other + 1, row, 0);
                softmax.update_row_max(row, row_max);
                const float split_weight = ex2_approx((row_max - softmax.row_max[row]) * LOGIT_TO_LOG2);
                softmax.row_sum[row] += split_weight * get_slot(other + 1, row, 1);
                UNROLLED(column, HEAD_DIM / 4)
                    softmax.values.at(row, column) += split_weight * get_slot(other + 1, row, 2 + column);
            }
}

// A row of `qkv` holds a token's queries, keys and values. blockIdx.y is the head, and z the image.
extern "C" __global__ void __launch_bounds__(THREADS) attention(const Half* qkv, Half* output, int token_count) {
    DYNAMIC_SHARED(shared);
    const int width = gridDim.y * HEAD_DIM, stride = 3 * width, steps = (token_count + STEP_KEYS - 1) / STEP_KEYS;
    const int split = threadIdx.x / 32 / QUERY_WARPS;
    const int first_row = blockIdx.x * ROWS + threadIdx.x / 32 % QUERY_WARPS * WARP_ROWS + threadIdx.x % 32 / 4;
    qkv += blockIdx.z * token_count * stride + blockIdx.y * HEAD_DIM;
    output += blockIdx.z * token_count * width + blockIdx.y * HEAD_DIM;

    const auto get_stage = [&](int step) {
        return reinterpret_cast<Half*>(shared) + step % STAGE_COUNT * 2 * STEP_KEYS * HEAD_DIM;
    };
    const auto prefetch_stage = [&](int step) {
        if (step < steps)
            UNROLLED(chunk, 2)
                copy_tile_async<STEP_KEYS, THREADS>(get_stage(step) + chunk * STEP_KEYS * HEAD_DIM,
                                                    qkv + (chunk + 1) * width, stride, step * STEP_KEYS,
                                                    token_count - 1);
        cp_async_commit_group();
    };
    griddepcontrol_wait();
    UNROLLED(step, STAGE_COUNT - 1) prefetch_stage(step);

    unsigned queries[HEAD_DIM / 16][WARP_ROWS / 16][4];
    UNROLLED(row, THREAD_ROWS) {
        const Half* query = qkv + Min()(first_row + 8 * row, token_count - 1) * stride + threadIdx.x % 4 * 2;
        UNROLLED(chunk, HEAD_DIM / 8)
            queries[chunk / 2][row / 2][row % 2 + chunk % 2 * 2] =
                *reinterpret_cast<const unsigned*>(query + 8 * chunk);
    }

    OnlineSoftmax softmax;
    for (int step = 0; step < steps; ++step) {
        cp_async_wait_group<STAGE_COUNT - 2>();
        __syncthreads();
        prefetch_stage(step + STAGE_COUNT - 1);
        const Half* keys = get_stage(step) + split * WARP_KEYS * HEAD_DIM;
        const int key_count = token_count - step * STEP_KEYS - split * WARP_KEYS;
        if (key_count > 0) accumulate_attention(softmax, queries, keys, keys + STEP_KEYS * HEAD_DIM, key_count);
    }
    griddepcontrol_launch_dependents();
    if (KEY_SPLITS > 1) merge_key_splits(softmax, shared);
    if (split) return;

    UNROLLED(row, THREAD_ROWS) {
        const float scale = 1 / quad_reduce(softmax.row_sum[row], Sum());
        UNROLLED(group, HEAD_DIM / 32) {
            Float8 outputs = softmax.values.get_float8(row, group);
            UNROLLED(i, 8) outputs.values[i] *= scale;
            if (first_row + 8 * row < token_count)
                store_halves(output + (first_row + 8 * row) * width + 32 * group + threadIdx.x % 4 * 8, outputs);
        }
    }
}
