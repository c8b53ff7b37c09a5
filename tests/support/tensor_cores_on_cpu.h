// kernels/cuda/vit/instructions.cuh on a CPU, with the layouts of NVIDIA's PTX manual.

namespace emulation {

// A copy completes only when it is waited for, and its destination holds NaN until then.
struct Copy { void* destination; const void* source; };
static std::vector<Copy> open_copies[1024];
static std::deque<std::vector<Copy>> committed_copies[1024];

inline float half_of(unsigned pair, int index) {
    static const auto table = [] {
        std::vector<float> floats(1 << 16);
        for (unsigned bits = 0; bits < 1 << 16; ++bits) floats[bits] = std::bit_cast<_Float16>((unsigned short)bits);
        return floats;
    }();
    return table[pair >> 16 * index & 0xffff];
}

inline void ldmatrix_x4(unsigned (&destination)[4], const void* row, bool transposed) {
    const auto* rows = warp().exchange(row);
    const int line = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
    for (int matrix = 0; matrix < 4; ++matrix) {
        const auto at = [&](int y, int x) -> unsigned {
            if (transposed) std::swap(y, x);
            return reinterpret_cast<const unsigned short*>(rows[8 * matrix + y])[x];
        };
        destination[matrix] = at(line, pair) | at(line, pair + 1) << 16;
    }
}

}  // namespace emulation

inline void cp_async(void* destination, const void* source) {
    if ((size_t(destination) | size_t(source)) % 16) abort();
    memset(destination, 0xff, 16);
    emulation::open_copies[threadIdx.x].push_back({destination, source});
}

inline void cp_async_commit_group() {
    emulation::committed_copies[threadIdx.x].push_back(std::exchange(emulation::open_copies[threadIdx.x], {}));
}

template <int PENDING> void cp_async_wait_group() {
    for (auto& groups = emulation::committed_copies[threadIdx.x]; groups.size() > PENDING; groups.pop_front())
        for (const auto& copy : groups.front()) memcpy(copy.destination, copy.source, 16);
}

inline void ldmatrix_x4(unsigned (&destination)[4], const void* row) { emulation::ldmatrix_x4(destination, row, false); }
inline void ldmatrix_x4_trans(unsigned (&destination)[4], const void* row) { emulation::ldmatrix_x4(destination, row, true); }

inline void mma_m16n8k16(float (&accumulator)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    struct Operands { float left[16][16], right[8][16]; };
    static Operands warp_results[32][2];
    const int lane = threadIdx.x % 32, line = lane / 4, pair = lane % 4 * 2;
    Operands& operands = warp_results[threadIdx.x / 32][emulation::warp().turn[lane] % 2];
    for (int i = 0; i < 2; ++i) {
        for (int part = 0; part < 4; ++part)
            operands.left[line + part % 2 * 8][pair + i + part / 2 * 8] = emulation::half_of(a[part], i);
        operands.right[line][pair + i] = emulation::half_of(b0, i);
        operands.right[line][pair + i + 8] = emulation::half_of(b1, i);
    }
    emulation::warp().exchange(0);
    for (int k = 0; k < 16; ++k)
        for (int i = 0; i < 4; ++i) accumulator[i] += operands.left[line + i / 2 * 8][k] * operands.right[pair + i % 2][k];
}

inline unsigned pack_halves(float first, float second) {
    return std::bit_cast<unsigned>(std::array{_Float16(first), _Float16(second)});
}

inline void griddepcontrol_wait() {}
inline void griddepcontrol_launch_dependents() {}
inline float rsqrtf(float value) { return 1 / sqrtf(value); }
inline float ex2_approx(float exponent) { return exp2f(exponent); }
