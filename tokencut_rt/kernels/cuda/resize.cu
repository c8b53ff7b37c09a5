// Area resize in integer arithmetic, so that the CPU and the GPU give the same bytes.

// A frame's address, strides and target size. A captured graph reads this, so a new frame needs
// no new capture and no copy.
// BGR is a negative channel stride from red, and grey a channel stride of 0.
struct Source {
    const unsigned char* red;
    long long height, width, row_stride, column_stride, channel_stride;
    long long resized_height, resized_width;
};

__device__ long long compute_overlap(long long target, long long target_span, long long source, long long source_span) {
    return Min()((target + 1) * target_span, (source + 1) * source_span) -
           Max()(target * target_span, source * source_span);
}

template <class T> __device__ void resize_pixel(const Source& source, int y, int x, T* output) {
    const long long height = source.resized_height, width = source.resized_width;
    if (height == source.height && width == source.width) {  // 64-bit divisions are slow
        const unsigned char* address = source.red + y * source.row_stride + x * source.column_stride;
        for (int channel = 0; channel < 3; ++channel) output[channel] = address[channel * source.channel_stride];
        return;
    }
    const long long area = source.height * source.width;
    const long long first_column = x * source.width / width;
    long long sums[3] = {area / 2, area / 2, area / 2};
    for (long long row = y * source.height / height; row * height < (y + 1) * source.height; ++row) {
        const long long row_weight = compute_overlap(y, source.height, row, height);
        for (long long column = first_column; column * width < (x + 1) * source.width; ++column) {
            const long long weight = row_weight * compute_overlap(x, source.width, column, width);
            const unsigned char* address = source.red + row * source.row_stride + column * source.column_stride;
            for (int channel = 0; channel < 3; ++channel)
                sums[channel] += weight * address[channel * source.channel_stride];
        }
    }
    for (int channel = 0; channel < 3; ++channel) output[channel] = sums[channel] / area;
}

// A thread for each output pixel.
extern "C" __global__ void resize_frame(const Source* source, unsigned char* rgb) {
    const int pixel = blockIdx.x * blockDim.x + threadIdx.x, width = source->resized_width;
    if (pixel < source->resized_height * width) resize_pixel(*source, pixel / width, pixel % width, rgb + 3 * pixel);
}

// Each image in the top left corner of its `height` x `width` frame, with the given colour past it.
// A thread for each output pixel; blockIdx.y is the image.
extern "C" __global__ void resize_and_pad(const Source* sources, float red, float green, float blue, float* frames,
                                          int height, int width) {
    const int pixel = blockIdx.x * blockDim.x + threadIdx.x;
    if (pixel >= height * width) return;
    const Source source = sources[blockIdx.y];
    const int y = pixel / width, x = pixel % width;
    float* output = frames + ((size_t)blockIdx.y * height * width + pixel) * 3;
    if (y < source.resized_height && x < source.resized_width)
        resize_pixel(source, y, x, output);
    else
        output[0] = red, output[1] = green, output[2] = blue;
}
