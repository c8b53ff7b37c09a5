// Patch extraction before the ViT, and the normalised features that the detector reads from it.

// A block for each token; blockIdx.y is the image. A patch's token is initialised to its position embedding, and its
// pixels are normalised and padded to `padded_width`. A prefix token is copied, and its pixels are zero.
// `colour` is the three means, then the three scales.
extern "C" __global__ void extract_patches(const float* frames, int rows, int columns, int patch, const float* colour,
                                           const float* prefix, const float* position, int width, Half* patches,
                                           int padded_width, float* tokens) {
    const int token = blockIdx.y * gridDim.x + blockIdx.x, index = int(blockIdx.x - gridDim.x) + rows * columns;
    const float* initial_token = index < 0 ? prefix + blockIdx.x * width : position + index * width;
    FOR_EACH_NODE(channel, width) tokens[token * width + channel] = initial_token[channel];

    const int row_length = 3 * patch, top = (blockIdx.y * rows + index / columns) * patch;
    const auto read_normalised = [&](int offset) {
        if (index < 0 || offset >= patch * row_length) return 0.f;
        const float level = frames[((size_t)(top + offset / row_length) * columns + index % columns) * row_length +
                                   offset % row_length];
        return (level - colour[offset % 3]) * colour[3 + offset % 3];
    };
    FOR_EACH_NODE(pair, padded_width / 2)
        reinterpret_cast<unsigned*>(patches + token * padded_width)[pair] =
            pack_halves(read_normalised(2 * pair), read_normalised(2 * pair + 1));
}

// A layer norm with no weights, written to slice `tap` of `taps` in each patch's features. A block
// for each patch; blockIdx.y is the image.
extern "C" __global__ void tap_features(const float* tokens, int prefix, int width, float epsilon, float* features,
                                        int tap, int taps) {
    griddepcontrol_wait();
    griddepcontrol_launch_dependents();
    const int patch = blockIdx.y * gridDim.x + blockIdx.x;
    const float* token = tokens + (patch + (blockIdx.y + 1) * prefix) * width;
    float sum = 0, squares = 0;
    FOR_EACH_NODE(channel, width) sum += token[channel];
    const float mean = block_reduce(sum, Sum()) / width;
    FOR_EACH_NODE(channel, width) squares += (token[channel] - mean) * (token[channel] - mean);
    const float scale = rsqrtf(block_reduce(squares, Sum()) / width + epsilon);
    FOR_EACH_NODE(channel, width)
        features[((size_t)patch * taps + tap) * width + channel] = (token[channel] - mean) * scale;
}
