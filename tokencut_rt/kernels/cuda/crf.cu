// The dense CRF with no host-side control flow, so that it can be captured in a CUDA graph. The occupied cells
// of the bilateral grid are found with a hash table; their number stays on the GPU.

constexpr unsigned long long NO_CODE = ~0ull;
constexpr int NO_CELL = -1;

#define FOR_EACH_ITEM(item, count) \
    for (int item = blockIdx.x * blockDim.x + threadIdx.x; item < (count); item += gridDim.x * blockDim.x)

// `slots` is a power of two, and more than there can be cells.
__device__ int hash_to_slot(unsigned long long code, int slots) {
    return (code * 0x9E3779B97F4A7C15ull >> 32) & (slots - 1);
}

__device__ void splat_pixel(const int* cells, int pixel, int pixels, float value, int* sums) {
    for (int layer = 0; layer < CRF_LAYERS; ++layer)
        atomicAdd(&sums[cells[layer * pixels + pixel]], (int)rintf(value * SPLAT_ONE));
}

extern "C" __global__ void crf_clear(unsigned long long* table, int slots, int* count) {
    FOR_EACH_ITEM(slot, slots) table[slot] = NO_CODE;
    if (blockIdx.x == 0 && threadIdx.x == 0) *count = 0;
}

// Number the cells in insertion order, and store each pixel's slot in `cells`. The numbering
// varies from run to run, but no result depends on it.
extern "C" __global__ void crf_find_cells(const unsigned char* rgb, const int* transforms, int height, int width,
                                          unsigned long long* table, int* cell_of_slot, int slots, int* count,
                                          unsigned long long* codes, int* cells, int* sums) {
    const int pixels = height * width;
    FOR_EACH_ITEM(item, CRF_LAYERS * pixels) {
        const unsigned long long code = compute_cell_code(rgb, transforms, item / pixels, item % pixels, width);
        int slot = hash_to_slot(code, slots);
        unsigned long long found;
        while ((found = atomicCAS(&table[slot], NO_CODE, code)) != NO_CODE && found != code)
            slot = (slot + 1) & (slots - 1);
        if (found == NO_CODE) {
            const int cell = cell_of_slot[slot] = atomicAdd(count, 1);
            codes[cell] = code;
            sums[cell] = 0;
        }
        cells[item] = slot;
    }
}

// Map each pixel's slot to its cell, count each cell's pixels, and find its ten neighbours.
extern "C" __global__ void crf_link_cells(const unsigned long long* table, const int* cell_of_slot, int slots,
                                          const int* count, const unsigned long long* codes, int* cells,
                                          int* neighbours, int capacity, int* sums) {
    FOR_EACH_ITEM(item, capacity) {
        cells[item] = cell_of_slot[cells[item]];
        atomicAdd(&sums[cells[item]], (int)SPLAT_ONE);
    }
    FOR_EACH_ITEM(cell, *count)
        for (int direction = 0; direction < 10; ++direction) {
            const unsigned long long step = 1ull << 10 * (direction / 2);
            const unsigned long long neighbour_code = direction % 2 ? codes[cell] + step : codes[cell] - step;
            int slot = hash_to_slot(neighbour_code, slots);
            while (table[slot] != NO_CODE && table[slot] != neighbour_code) slot = (slot + 1) & (slots - 1);
            neighbours[direction * capacity + cell] = table[slot] == NO_CODE ? NO_CELL : cell_of_slot[slot];
        }
}

// Return a cell's value after a 1-2-1 blur along each axis from FIRST to LAST. Gathering neighbours of neighbours
// does in one launch what would take one for each axis.
template <int FIRST, int LAST, class Read>
__device__ float blur_cell(const int* neighbours, int capacity, int cell, Read read) {
    if (cell == NO_CELL) return 0;
    if constexpr (LAST < FIRST) {
        return read(cell);
    } else {
        const int before = neighbours[2 * LAST * capacity + cell];
        const int after = neighbours[(2 * LAST + 1) * capacity + cell];
        return 2 * blur_cell<FIRST, LAST - 1>(neighbours, capacity, cell, read) +
               (blur_cell<FIRST, LAST - 1>(neighbours, capacity, before, read) +
                blur_cell<FIRST, LAST - 1>(neighbours, capacity, after, read));
    }
}

// Both blur kernels run once with `normalising`, on the pixel counts, which gives `scale`.
extern "C" __global__ void crf_blur_colour(const int* count, const int* neighbours, int capacity, const int* sums,
                                           const float* scale, float* partial, int normalising) {
    const auto read = [=](int cell) { return sums[cell] / SPLAT_ONE * (normalising ? 1 : scale[cell]); };
    FOR_EACH_ITEM(cell, *count) partial[cell] = blur_cell<0, 2>(neighbours, capacity, cell, read);
}

// It also clears `sums` for the next splat.
extern "C" __global__ void crf_blur_position(const int* count, const int* neighbours, int capacity, int* sums,
                                             float* scale, const float* partial, int normalising, float weight,
                                             float* message) {
    FOR_EACH_ITEM(cell, *count) {
        const float sum = blur_cell<3, 4>(neighbours, capacity, cell, [=](int other) { return partial[other]; });
        if (normalising)
            scale[cell] = 1 / sqrtf(fmaxf(sum, 1));
        else
            message[cell] = sum * scale[cell] * weight;
        sums[cell] = 0;
    }
}

// Upsample a patch mask to pixels. Each table holds the first patch under each pixel, then the last.
extern "C" __global__ void upsample_patches(const bool* patches, int columns, const int* row_ranges,
                                            const int* column_ranges, bool* mask, int height, int width) {
    FOR_EACH_ITEM(pixel, height * width) {
        const int y = pixel / width, x = pixel % width;
        bool any = false;
        for (int row = row_ranges[y]; row <= row_ranges[height + y]; ++row)
            for (int column = column_ranges[x]; column <= column_ranges[width + x]; ++column)
                any |= patches[row * columns + column];
        mask[pixel] = any;
    }
}

extern "C" __global__ void crf_initialise(const bool* coarse, const int* cells, int pixels, float* belief, int* sums) {
    FOR_EACH_ITEM(pixel, pixels) {
        belief[pixel] = tanhf(coarse[pixel] ? 0.5f : -0.5f);
        splat_pixel(cells, pixel, pixels, belief[pixel], sums);
    }
}

// One mean-field step, with a block of 256 threads for each 32 x 8 pixels. It splats the new belief
// for the next step; the `last` writes it as `levels` from 0 to 255 instead.
extern "C" __global__ void crf_step(const float* belief, const bool* coarse, const int* cells,
                                    const float* cell_message, const float* taps, const float* row_scale,
                                    const float* column_scale, int height, int width, float* out, int* sums,
                                    unsigned char* levels, int last) {
    constexpr int SPAN = 32 + 2 * GAUSSIAN_RADIUS;
    __shared__ float vertical_sums[8][SPAN];
    FOR_EACH_NODE(entry, 8 * SPAN) {
        const int y = blockIdx.y * 8 + entry / SPAN, x = blockIdx.x * 32 + entry % SPAN - GAUSSIAN_RADIUS;
        float sum = 0;
        if (x >= 0 && x < width) {
            for (int tap = 0; tap <= 2 * GAUSSIAN_RADIUS; ++tap) {
                const int row = y + tap - GAUSSIAN_RADIUS;
                if (row >= 0 && row < height) sum += taps[tap] * row_scale[row] * belief[row * width + x];
            }
            sum *= column_scale[x];
        }
        vertical_sums[entry / SPAN][entry % SPAN] = sum;
    }
    __syncthreads();

    const int y = blockIdx.y * 8 + threadIdx.x / 32, x = blockIdx.x * 32 + threadIdx.x % 32;
    if (y >= height || x >= width) return;
    const int pixel = y * width + x, pixels = height * width;
    float message = 0;
    for (int tap = 0; tap <= 2 * GAUSSIAN_RADIUS; ++tap)
        message += taps[tap] * vertical_sums[threadIdx.x / 32][threadIdx.x % 32 + tap];
    float logit = (coarse[pixel] ? 1 : -1) + message * row_scale[y] * column_scale[x];
    for (int layer = 0; layer < CRF_LAYERS; ++layer) logit += cell_message[cells[layer * pixels + pixel]];
    const float updated = out[pixel] = tanhf(logit / 2);
    if (last)
        levels[pixel] = (updated + 1) * 127.5f + 0.5f;
    else
        splat_pixel(cells, pixel, pixels, updated, sums);
}
