// Partition an eigenvector: the mean split, the seed's component and its box. A block for each image.

constexpr int SHARED_FLOOD_NODES = 16384;

// Mark the 4-connected component of `foreground` that contains `seed`. A thread handles at most 64 nodes.
__device__ void flood_fill(const bool* foreground, int seed, bool* component, int rows, int columns) {
    __shared__ bool shared_visited[SHARED_FLOOD_NODES];
    const int nodes = rows * columns;
    bool* visited = nodes <= SHARED_FLOOD_NODES ? shared_visited : component;
    unsigned long long unvisited = 0, node_bit = 1;  // a bit for each of this thread's nodes
    FOR_EACH_NODE(node, nodes) {
        visited[node] = node == seed;
        if (foreground[node] && node != seed) unvisited |= node_bit;
        node_bit <<= 1;
    }
    for (;;) {
        __syncthreads();
        // A barrier separates the reads from the writes.
        unsigned long long frontier = 0;
        node_bit = 1;
        FOR_EACH_NODE(node, nodes) {
            const int column = node % columns;
            if ((unvisited & node_bit) &&
                ((column > 0 && visited[node - 1]) || (column + 1 < columns && visited[node + 1]) ||
                 (node >= columns && visited[node - columns]) || (node + columns < nodes && visited[node + columns])))
                frontier |= node_bit;
            node_bit <<= 1;
        }
        if (!__syncthreads_or(frontier != 0)) break;
        unvisited &= ~frontier;
        FOR_EACH_NODE(node, nodes) {
            if (frontier & 1) visited[node] = true;
            frontier >>= 1;
        }
    }
    FOR_EACH_NODE(node, nodes) component[node] = visited[node];
}

__device__ int find_argmax(const float* values, int nodes) {
    float maximum = values[0];
    FOR_EACH_NODE(node, nodes) maximum = fmaxf(maximum, values[node]);
    maximum = block_reduce(maximum, Max());
    int first = nodes - 1;
    FOR_EACH_NODE(node, nodes)
        if (values[node] == maximum) first = Min()(first, node);
    return block_reduce(first, Min());
}

__device__ void write_box(const bool* mask, int rows, int columns, Record& record) {
    int left = columns, top = rows, right = 0, bottom = 0;
    FOR_EACH_NODE(node, rows * columns)
        if (mask[node]) {
            left = Min()(left, node % columns), right = Max()(right, node % columns + 1);
            top = Min()(top, node / columns), bottom = Max()(bottom, node / columns + 1);
        }
    left = block_reduce(left, Min()), right = block_reduce(right, Max());
    top = block_reduce(top, Min()), bottom = block_reduce(bottom, Max());
    if (threadIdx.x == 0) record.box[0] = left, record.box[1] = top, record.box[2] = right, record.box[3] = bottom;
}

// Return whether the prior's union covers a larger fraction of the nodes outside `high` than inside.
__device__ bool should_invert_partition(const bool* high, const float* logits, int nodes) {
    int size = 0, union_size = 0, overlap_size = 0;
    FOR_EACH_NODE(node, nodes) {
        const bool in_union = logits[node] > 0;
        size += high[node], union_size += in_union, overlap_size += high[node] && in_union;
    }
    size = block_reduce(size, Sum());
    union_size = block_reduce(union_size, Sum());
    overlap_size = block_reduce(overlap_size, Sum());
    return (long long)overlap_size * (nodes - size) < (long long)(union_size - overlap_size) * size;
}

// Each eigenvector's sign is set so that the foreground has the high values. The prior is the first of
// each image's `units` rows of `logits`.
extern "C" __global__ void __launch_bounds__(1024)
    partition(const float* logits, int units, float* eigenvectors, bool* foregrounds, bool* masks, Record* records,
              int rows, int columns) {
    Record& record = records[blockIdx.x];
    if (record.status != SOLVED) return;
    const int nodes = rows * columns;
    const size_t first = (size_t)blockIdx.x * nodes;
    float* vector = eigenvectors + first;
    bool* foreground = foregrounds + first;
    const bool is_flat = record.eigenvalue < MIN_EIGENVALUE;

    float sum = 0, maximum = 0, minimum = 0;
    FOR_EACH_NODE(node, nodes) {
        sum += vector[node];
        maximum = fmaxf(maximum, vector[node]), minimum = fminf(minimum, vector[node]);
    }
    const float mean = block_reduce(sum, Sum()) / nodes;
    maximum = block_reduce(maximum, Max()), minimum = block_reduce(minimum, Min());
    const float sign = is_flat ? 0 : maximum >= -minimum ? 1 : -1;
    FOR_EACH_NODE(node, nodes) {
        vector[node] *= sign;
        foreground[node] = is_flat || vector[node] > sign * mean;
    }
    if (units && should_invert_partition(foreground, logits + first * units, nodes))
        FOR_EACH_NODE(node, nodes) vector[node] = -vector[node], foreground[node] = !foreground[node];
    __syncthreads();
    flood_fill(foreground, find_argmax(vector, nodes), masks + first, rows, columns);
    write_box(masks + first, rows, columns, record);
}
