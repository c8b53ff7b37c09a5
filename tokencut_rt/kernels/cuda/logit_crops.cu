// The confident candidates' mask logits, cropped as by `crop_logits` in cpu/logit_crops.py.

// A block for each candidate; blockIdx.y is the image. Both addresses are of pinned host memory, so only
// the windows cross the bus: float (images, candidates, height * width) values, and int (images,
// candidates, 5) layout. A candidate whose score is under `*min_score` gets an empty window.
extern "C" __global__ void crop_logits(const float* scores, const float* logits, const float* min_score,
                                       float threshold, unsigned long long values_address,
                                       unsigned long long layout_address, int height, int width) {
    const int cells = height * width;
    const size_t candidate = (size_t)blockIdx.y * gridDim.x + blockIdx.x;
    const float* source = logits + candidate * cells;
    int left = width, top = height, right = 0, bottom = 0;
    if (scores[candidate] >= *min_score) {  // the same for every thread, so all reach the barriers
        FOR_EACH_NODE(cell, cells)
            if (source[cell] > threshold) {
                left = Min()(left, cell % width), right = Max()(right, cell % width + 1);
                top = Min()(top, cell / width), bottom = Max()(bottom, cell / width + 1);
            }
        left = block_reduce(left, Min()), right = block_reduce(right, Max());
        top = block_reduce(top, Min()), bottom = block_reduce(bottom, Max());
    }
    if (bottom) {
        left = Max()(left - 1, 0), right = Min()(right + 1, width);
        top = Max()(top - 1, 0), bottom = Min()(bottom + 1, height);
    } else {
        left = top = 0;
    }
    const int columns = right - left;
    float* window = (float*)values_address + candidate * cells;
    FOR_EACH_NODE(cell, columns * (bottom - top))
        window[cell] = source[(top + cell / columns) * width + left + cell % columns];
    if (threadIdx.x == 0) {
        int* layout = (int*)layout_address + 5 * candidate;
        layout[0] = blockIdx.x * cells, layout[1] = left, layout[2] = top, layout[3] = right, layout[4] = bottom;
    }
}
