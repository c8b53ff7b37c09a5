// Painting run-length encoded masks, as `paint_runs` in cpu/runs.py does. A warp for each run.

struct Run {
    int y, start, end, object;
};

// Set each run's pixels in its object's plane of the zeroed (objects, height, width) `masks`.
extern "C" __global__ void paint_masks(const Run* runs, int run_count, bool* masks, int height, int width) {
    const int index = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
    if (index >= run_count) return;
    const Run run = runs[index];
    bool* row = masks + ((size_t)run.object * height + run.y) * width;
    for (int x = run.start + threadIdx.x % 32; x < run.end; x += 32) row[x] = true;
}

// Give each pixel of the zeroed `priorities` the value `object_count` minus the first object that covers it.
extern "C" __global__ void paint_priorities(const Run* runs, int run_count, int* priorities, int object_count,
                                            int width) {
    const int index = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
    if (index >= run_count) return;
    const Run run = runs[index];
    int* row = priorities + (size_t)run.y * width;
    for (int x = run.start + threadIdx.x % 32; x < run.end; x += 32) atomicMax(row + x, object_count - run.object);
}
