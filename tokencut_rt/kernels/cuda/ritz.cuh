// The top eigenpair of Lanczos's tridiagonal matrix, and its gap to the next.

struct Ritz {
    float alpha[MAX_STEPS], beta[MAX_STEPS];  // beta[j] couples steps j and j + 1
    float values[2];                          // the largest first
    float vector[MAX_STEPS], inverse_pivots[MAX_STEPS];
};

// Count the eigenvalues above `shift`, by the Sturm sequence.
__device__ int count_eigenvalues_above(const Ritz& ritz, int steps, float shift) {
    int count = 0;
    float pivot = 1;
    for (int j = 0; j < steps; ++j) {
        pivot = ritz.alpha[j] - shift - (j ? ritz.beta[j - 1] * ritz.beta[j - 1] / pivot : 0);
        if (fabsf(pivot) < 1e-20f) pivot = -1e-20f;
        count += pivot > 0;
    }
    return count;
}

// Find the eigenvalue of a given `rank` (0 is the largest) by 33-way bisection of [-1, 1] in one warp.
__device__ float find_eigenvalue(const Ritz& ritz, int steps, int rank) {
    float low = -1.001f, stride = 2.002f;
    for (int round = 0; round < 5; ++round) {
        stride /= 33;
        const float shift = low + stride * (threadIdx.x % 32 + 1);
        low += stride * __popc(__ballot_sync(FULL_WARP_MASK, count_eigenvalues_above(ritz, steps, shift) > rank));
    }
    return low + stride / 2;
}

// Inverse iteration. Just above the top eigenvalue, shift - T is positive definite and its inverse
// has no negative entry, so nothing cancels and the tiny last component keeps its precision.
__device__ void find_top_vector(Ritz& ritz, int steps) {
    constexpr float MARGIN = 1e-6f;
    float* vector = ritz.vector;
    for (int j = 0; j < steps; ++j) {
        const float schur_term = j ? ritz.beta[j - 1] * ritz.beta[j - 1] * ritz.inverse_pivots[j - 1] : 0;
        ritz.inverse_pivots[j] = 1 / fmaxf(ritz.values[0] + MARGIN - ritz.alpha[j] - schur_term, 1e-12f);
        vector[j] = j == 0;
    }
    for (int round = 0; round < 4; ++round) {
        float carry = 0, squares = 0;
        for (int j = 0; j < steps; ++j) {
            vector[j] = (vector[j] + carry) * ritz.inverse_pivots[j];
            carry = ritz.beta[j] * vector[j];
        }
        carry = 0;
        for (int j = steps - 1; j >= 0; --j) {
            carry = vector[j] += ritz.beta[j] * ritz.inverse_pivots[j] * carry;
            squares += carry * carry;
        }
        const float scale = 1 / sqrtf(squares);
        for (int j = 0; j < steps; ++j) vector[j] *= scale;
    }
}

// For a block of at least two warps, once alpha and beta are visible to all of it.
__device__ void solve_ritz(Ritz& ritz, int steps) {
    const int warp = threadIdx.x / 32;
    if (warp < 2) {
        const float value = find_eigenvalue(ritz, steps, warp);
        if (threadIdx.x % 32 == 0) ritz.values[warp] = value;
    }
    if (threadIdx.x == 0) find_top_vector(ritz, steps);
    __syncthreads();
}
