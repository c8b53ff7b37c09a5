// The second eigenvector of the normalised graph: Lanczos with full reorthogonalisation, a block
// for each image. runtime/cut/eigen.py implements the same method over arrays, as the test oracle.

// Few graphs converge sooner, and a check costs about as much as a step.
constexpr int FIRST_CHECK = 8;

// One image's vectors. The first `shared_vectors` lie in shared memory, and the rest in the
// workspace, which lanczos.py allocates.
struct Krylov {
    int nodes, shared_vectors;
    float* shared_storage;
    float* global_storage;
    float* scale;    // D^-1/2
    float* operand;  // scale * the newest basis vector: the operand of the matrix product
    float* work;
    float* alpha;
    float* beta;
    float* operand_sum;

    __device__ Krylov(float* workspace, int image, int nodes_, float* shared = nullptr, int shared_vectors_ = 0)
        : nodes(nodes_), shared_vectors(shared_vectors_), shared_storage(shared) {
        global_storage = workspace + image * ((size_t)(MAX_STEPS + 5) * nodes + 2 * MAX_STEPS + 1);
        scale = get_vector(0);
        operand = get_vector(1);
        work = get_vector(2);
        alpha = global_storage + (size_t)(MAX_STEPS + 5) * nodes;
        beta = alpha + MAX_STEPS;
        operand_sum = beta + MAX_STEPS;
    }

    __device__ float* get_vector(int index) const {
        return (index < shared_vectors ? shared_storage : global_storage) + index * nodes;
    }

    // The known eigenvector D^1/2 1, then a vector for each step.
    __device__ float* get_basis(int index) const { return get_vector(3 + index); }
};

__device__ const unsigned* get_image_bits(const unsigned* bits, int image, int nodes) {
    return bits + (size_t)image * nodes * ((nodes + 31) / 32);
}

// Orthonormalise `work` into basis vector `index`. Output its norm before scaling (beta), and its
// coefficient along the previous basis vector (alpha).
__device__ void extend_basis(const Krylov& krylov, int index, float& norm, float& previous_coefficient) {
    __shared__ float coefficients[MAX_STEPS + 1];
    const int nodes = krylov.nodes, lane = threadIdx.x % 32;
    float squares = 0;
    previous_coefficient = 0;
    for (int pass = 0; pass < 2; ++pass) {
        __syncthreads();
        for (int j = threadIdx.x / 32; j < index; j += blockDim.x / 32) {
            float coefficient = 0;
#pragma unroll 8
            for (int node = lane; node < nodes; node += 32)
                coefficient += krylov.get_basis(j)[node] * krylov.work[node];
            coefficient = warp_reduce(coefficient, Sum());
            if (lane == 0) coefficients[j] = coefficient;
        }
        __syncthreads();
        previous_coefficient += coefficients[index - 1];
        squares = 0;
        FOR_EACH_NODE(node, nodes) {
            float remainder = krylov.work[node];
#pragma unroll 8
            for (int j = 0; j < index; ++j) remainder -= coefficients[j] * krylov.get_basis(j)[node];
            krylov.work[node] = remainder;
            squares += remainder * remainder;
        }
    }
    norm = sqrtf(block_reduce(squares, Sum()));

    float sum = 0;
    FOR_EACH_NODE(node, nodes) {
        const float unit = krylov.work[node] / fmaxf(norm, 1e-30f);
        krylov.get_basis(index)[node] = unit;
        sum += krylov.operand[node] = unit * krylov.scale[node];
    }
    sum = block_reduce(sum, Sum());
    if (threadIdx.x == 0) *krylov.operand_sum = sum;
}

// Return false if a node has no edge, not even a self-loop, which means that its key is not finite.
// `allow_isolated` disables that check, for a graph from which nodes were removed.
__device__ bool initialise_basis(const Krylov& krylov, const int* counts, const float* start, bool allow_isolated,
                                 Record& record) {
    float volume = 0;
    bool isolated = false;
    FOR_EACH_NODE(node, krylov.nodes) {
        const float degree = (1 - AFFINITY_EPSILON) * counts[node] + AFFINITY_EPSILON * krylov.nodes;
        krylov.scale[node] = 1 / sqrtf(degree);
        krylov.work[node] = start[node] * sqrtf(degree);
        volume += degree;
        isolated |= counts[node] == 0 && !allow_isolated;
    }
    volume = block_reduce(volume, Sum());
    FOR_EACH_NODE(node, krylov.nodes) krylov.get_basis(0)[node] = 1 / (krylov.scale[node] * sqrtf(volume));
    float norm, previous_coefficient;
    extend_basis(krylov, 1, norm, previous_coefficient);
    isolated = __syncthreads_or(isolated);
    if (threadIdx.x == 0) record.status = isolated ? BAD_KEYS : UNSOLVED;
    return !isolated;
}

// Run Lanczos step `step` (from 1), given `work` = bits x operand. Return true on convergence.
__device__ bool run_step(const Krylov& krylov, int step, float* eigenvector, Record& record) {
    __shared__ Ritz ritz;
    const int nodes = krylov.nodes;
    const float epsilon_term = AFFINITY_EPSILON * *krylov.operand_sum;
    FOR_EACH_NODE(node, nodes)
        krylov.work[node] = krylov.scale[node] * ((1 - AFFINITY_EPSILON) * krylov.work[node] + epsilon_term);
    float alpha, beta;
    extend_basis(krylov, step + 1, beta, alpha);
    if (threadIdx.x == 0) krylov.alpha[step - 1] = alpha, krylov.beta[step - 1] = beta;
    __syncthreads();

    const bool complete = beta < LANCZOS_BREAKDOWN_NORM || step >= nodes - 1;
    if (!complete && (step < FIRST_CHECK || step % 2)) return false;
    FOR_EACH_NODE(j, step) ritz.alpha[j] = krylov.alpha[j], ritz.beta[j] = krylov.beta[j];
    __syncthreads();
    solve_ritz(ritz, step);
    const float residual = beta * ritz.vector[step - 1];
    if (!complete && !(residual <= LANCZOS_TOLERANCE * (ritz.values[0] - ritz.values[1]))) return false;

    FOR_EACH_NODE(node, nodes) {
        float sum = 0;
        for (int j = 0; j < step; ++j) sum += ritz.vector[j] * krylov.get_basis(j + 1)[node];
        eigenvector[node] = sum * krylov.scale[node];
    }
    if (threadIdx.x == 0)
        record.status = SOLVED, record.steps = step, record.eigenvalue = nodes > 1 ? ritz.values[0] : 0;
    return true;
}

// With `steps` = MAX_STEPS this is the whole solve. With 0, and no shared vectors, it only initialises
// the basis, and the host then alternates the two kernels below, which suits a large graph.
extern "C" __global__ void __launch_bounds__(1024)
    lanczos_solve(const unsigned* bits, const int* counts, const float* starts, float* workspace, float* eigenvectors,
                  Record* records, int nodes, int steps, int shared_vectors, int allow_isolated) {
    DYNAMIC_SHARED(shared);
    const int image = blockIdx.x;
    const size_t first = (size_t)image * nodes;
    const Krylov krylov(workspace, image, nodes, shared, shared_vectors);
    if (!initialise_basis(krylov, counts + first, starts + first, allow_isolated, records[image])) return;
    for (int step = 1; step <= steps; ++step) {
        multiply_rows(get_image_bits(bits, image, nodes), krylov.operand, krylov.work, nodes, 0, nodes);
        if (run_step(krylov, step, eigenvectors + first, records[image])) return;
    }
}

extern "C" __global__ void lanczos_product(const unsigned* bits, float* workspace, const Record* records, int nodes) {
    const int image = blockIdx.y;
    if (records[image].status != UNSOLVED) return;
    const Krylov krylov(workspace, image, nodes);
    multiply_block_rows(get_image_bits(bits, image, nodes), krylov.operand, krylov.work, nodes);
}

extern "C" __global__ void __launch_bounds__(1024)
    lanczos_step(float* workspace, float* eigenvectors, Record* records, int nodes, int step) {
    const int image = blockIdx.x;
    if (records[image].status != UNSOLVED) return;
    run_step(Krylov(workspace, image, nodes), step, eigenvectors + (size_t)image * nodes, records[image]);
}
