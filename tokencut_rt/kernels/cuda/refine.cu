// The bilateral solver's filters. A grid's missing neighbour is its last cell, which stays 0.

// The layer, then five coordinates of 10 bits.
__device__ long long compute_cell_code(const unsigned char* rgb, const int* transforms, int layer, int pixel,
                                       int width) {
    const int point[6] = {pixel / width, pixel % width, rgb[3 * pixel], rgb[3 * pixel + 1], rgb[3 * pixel + 2], 1};
    long long code = layer;
    for (int axis = 0; axis < 5; ++axis) {
        int coordinate = 0;
        for (int term = 0; term < 6; ++term) coordinate += transforms[(layer * 5 + axis) * 6 + term] * point[term];
        code = code << 10 | coordinate >> 16;
    }
    return code;
}

// A thread for each pixel; blockIdx.y is the layer.
extern "C" __global__ void locate_pixels(const unsigned char* rgb, const int* transforms, long long* codes, int height,
                                         int width) {
    const int pixel = blockIdx.x * blockDim.x + threadIdx.x;
    if (pixel < height * width)
        codes[blockIdx.y * height * width + pixel] = compute_cell_code(rgb, transforms, blockIdx.y, pixel, width);
}

// A thread for each cell; blockIdx.y is the axis, and blockIdx.z the direction along it.
extern "C" __global__ void link_cells(const long long* codes, int* neighbours, int count) {
    const int cell = blockIdx.x * blockDim.x + threadIdx.x;
    if (cell > count) return;
    int found = count;
    if (cell < count) {
        const long long neighbour_code = codes[cell] + (blockIdx.z ? 1 : -1) * (1ll << 10 * blockIdx.y);
        int low = 0, high = count;
        while (low < high) {
            const int middle = (low + high) / 2;
            if (codes[middle] < neighbour_code)
                low = middle + 1;
            else
                high = middle;
        }
        if (low < count && codes[low] == neighbour_code) found = low;
    }
    neighbours[(blockIdx.y * (count + 1) + cell) * 2 + blockIdx.z] = found;
}

// In fixed point, so that the order of the additions cannot change the result.
extern "C" __global__ void splat(const int* cells, const float* values, int* sums, int pixels) {
    const int pixel = blockIdx.x * blockDim.x + threadIdx.x;
    if (pixel < pixels) atomicAdd(&sums[cells[blockIdx.y * pixels + pixel]], (int)rintf(values[pixel] * SPLAT_ONE));
}

extern "C" __global__ void blur_cells(const int* neighbours, const float* values, float* out, int count, int axes,
                                      float centre) {
    const int cell = blockIdx.x * blockDim.x + threadIdx.x;
    if (cell >= count) return;
    float sum = centre * values[cell];
    for (int axis = 0; axis < axes; ++axis) {
        const int* pair = neighbours + (axis * count + cell) * 2;
        sum += values[pair[0]] + values[pair[1]];
    }
    out[cell] = sum;
}
