// Just enough of CUDA to run the kernels' own source on a CPU, one block at a time.
// A block's threads are fibers, because system threads would spend their time in context switches.

#include <math.h>
#include <ucontext.h>
#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#endif

#include <array>
#include <atomic>
#include <bit>
#include <cstring>
#include <deque>
#include <functional>
#include <utility>
#include <vector>

#define EMULATED
#define __global__
#define __device__ inline
#define __shared__ static
#define DYNAMIC_SHARED(name) float* name = emulation::dynamic_shared.data()
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

struct dim3 { unsigned x, y, z; };
static dim3 blockDim, gridDim, blockIdx, threadIdx;

namespace emulation {

// The scheduler is hidden from the sanitizers. ThreadSanitizer sees each fiber as a thread, ordered
// by barriers only. The built-in jumps are used because the sanitizers intercept the C library's.
#define UNSANITIZED __attribute__((no_sanitize("address", "thread"), noinline))
#ifdef __SANITIZE_THREAD__
#define TSAN(statement) statement
#else
#define TSAN(statement)
#endif

struct Context {
    void* jump_buffer[5];
    void* tsan_fiber;
};
struct Fiber {
    Context context;
    const unsigned* phase;  // of the barrier that it waits at
    unsigned waits_for;
    bool started, done;
};
static Fiber fibers[1024];
static Context scheduler;
static const std::function<void()>* fiber_body;
static char block_start, block_end;  // synchronisation addresses

UNSANITIZED static void jump_to(Context& context) {
    TSAN(__tsan_switch_to_fiber(context.tsan_fiber, __tsan_switch_to_fiber_no_sync));
    __builtin_longjmp(context.jump_buffer, 1);
}

UNSANITIZED static void yield_to_scheduler(Fiber& fiber) {
    if (!__builtin_setjmp(fiber.context.jump_buffer)) jump_to(scheduler);
}

struct Barrier {
    unsigned expected, arrived = 0, phase = 0;
    long phase_addresses[2];  // so that an early arrival at the next phase orders nothing in this one
    explicit Barrier(unsigned count) : expected(count) {}
    UNSANITIZED void arrive_and_drop() {
        TSAN(__tsan_release(&phase_addresses[phase % 2]));
        if (arrived == --expected) arrived = 0, ++phase;
    }
    UNSANITIZED void arrive_and_wait() {
        Fiber& fiber = fibers[threadIdx.x];
        fiber.phase = &phase, fiber.waits_for = phase + 1;
        TSAN(void* address = &phase_addresses[phase % 2]; __tsan_release(address));
        if (++arrived == expected) arrived = 0, ++phase;
        yield_to_scheduler(fiber);
        TSAN(__tsan_acquire(address));
    }
};

UNSANITIZED static void run_fiber() {
    TSAN(__tsan_acquire(&block_start));
    (*fiber_body)();
    TSAN(__tsan_release(&block_end));
    fibers[threadIdx.x].done = true;
    jump_to(scheduler);
}

UNSANITIZED static void enter_fiber(Fiber& fiber) {
    alignas(64) static char stacks[1024][1 << 16];
    static ucontext_t context;
    if (__builtin_setjmp(scheduler.jump_buffer)) return;
    if (fiber.started) jump_to(fiber.context);
    fiber.started = true;
    if (!context.uc_stack.ss_sp) getcontext(&context);
    context.uc_stack = {stacks[threadIdx.x], 0, sizeof stacks[0]};
    makecontext(&context, run_fiber, 0);
    TSAN(__tsan_switch_to_fiber(fiber.context.tsan_fiber, __tsan_switch_to_fiber_no_sync));
    setcontext(&context);
}

// False on a deadlock: threads at different barriers.
UNSANITIZED static bool run_threads(unsigned count, const std::function<void()>& body) {
    fiber_body = &body;
    for (unsigned x = 0; x < count; ++x) {
        fibers[x].started = fibers[x].done = false;
        TSAN(if (!fibers[x].context.tsan_fiber) fibers[x].context.tsan_fiber = __tsan_create_fiber(0));
    }
    TSAN(scheduler.tsan_fiber = __tsan_get_current_fiber(); __tsan_release(&block_start));
    for (bool moved = true; moved;) {
        moved = false;
        for (unsigned x = 0; x < count; ++x)
            while (!fibers[x].done && (!fibers[x].started || *fibers[x].phase == fibers[x].waits_for))
                threadIdx = {x, 0, 0}, enter_fiber(fibers[x]), moved = true;
    }
    TSAN(__tsan_acquire(&block_end));
    for (unsigned x = 0; x < count; ++x) if (!fibers[x].done) return false;
    return true;
}

// Threads that can meet and swap values. With two sets of slots, an exchange needs one barrier.
struct Group {
    Barrier barrier;
    unsigned size;
    std::vector<unsigned long long> slots[2];
    std::vector<unsigned> turn;
    explicit Group(unsigned count) : barrier(count), size(count), turn(count) {
        slots[0].resize(count), slots[1].resize(count);
    }
    template <class T> const unsigned long long* exchange(T value) {
        const unsigned me = threadIdx.x % size;
        auto& shared = slots[turn[me]++ % 2];
        shared[me] = 0, memcpy(&shared[me], &value, sizeof value);
        barrier.arrive_and_wait();
        return shared.data();
    }
};
static std::vector<float> dynamic_shared;
static std::deque<Group> groups;  // the block, then its warps
static Group& warp() { return groups[1 + threadIdx.x / 32]; }

static bool run_grid(unsigned shared_bytes, const std::function<void()>& kernel) {
    for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z)
        for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
            for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
                dynamic_shared = std::vector<float>(shared_bytes / sizeof(float), NAN);
                groups.clear(), groups.emplace_back(blockDim.x);
                for (unsigned x = 0; x < blockDim.x; x += 32) groups.emplace_back(32);
                // A thread that leaves is not waited for by its block, but a warp must stay whole.
                if (!run_threads(blockDim.x, [&] { kernel(), groups[0].barrier.arrive_and_drop(); }))
                    return false;
            }
    return true;
}

// NumPy's type codes; "V" is a struct.
template <class T> constexpr char code = 'V';
template <> constexpr char code<bool> = '?';
template <> constexpr char code<unsigned char> = 'B';
template <> constexpr char code<int> = 'i';
template <> constexpr char code<unsigned> = 'I';
template <> constexpr char code<long long> = 'l';
template <> constexpr char code<unsigned long long> = 'L';
template <> constexpr char code<float> = 'f';

// Two letters for each parameter: "*" or "=", and its type.
template <class... Parameters> const char* signature(void (*)(Parameters...)) {
    static char text[2 * sizeof...(Parameters) + 1];
    char* at = text;
    ((*at++ = std::is_pointer_v<Parameters> ? '*' : '=',
      *at++ = code<std::remove_cv_t<std::remove_pointer_t<Parameters>>>), ...);
    return text;
}

template <class... Parameters> bool launch(void (*kernel)(Parameters...), const unsigned* sizes, void** values) {
    gridDim = {sizes[0], sizes[1], sizes[2]}, blockDim = {sizes[3], 1, 1};
    return [&]<size_t... I>(std::index_sequence<I...>) {
        return run_grid(sizes[4], [&] { kernel(*static_cast<Parameters*>(values[I])...); });
    }(std::index_sequence_for<Parameters...>());
}

}  // namespace emulation

#define EXPOSE(kernel)                                                                     \
    extern "C" const char* signature_##kernel() { return emulation::signature(kernel); }   \
    extern "C" bool launch_##kernel(const unsigned* sizes, void** values) {                \
        return emulation::launch(kernel, sizes, values);                                   \
    }

inline void __syncthreads() { emulation::groups[0].barrier.arrive_and_wait(); }

inline int __syncthreads_or(int flag) {
    const auto* flags = emulation::groups[0].exchange(flag);
    unsigned long long any = 0;
    for (unsigned x = 0; x < blockDim.x; ++x) any |= flags[x];
    return any != 0;
}

template <class T> T __shfl_xor_sync(unsigned, T value, int distance) {
    memcpy(&value, &emulation::warp().exchange(value)[threadIdx.x % 32 ^ distance], sizeof value);
    return value;
}

inline unsigned __ballot_sync(unsigned, int flag) {
    const auto* flags = emulation::warp().exchange(flag);
    unsigned votes = 0;
    for (int lane = 0; lane < 32; ++lane) votes |= unsigned(flags[lane] != 0) << lane;
    return votes;
}

inline int __popc(unsigned word) { return __builtin_popcount(word); }

template <class T> T atomicAdd(T* at, T value) {
    return std::atomic_ref(*at).fetch_add(value, std::memory_order_relaxed);
}

template <class T> T atomicMax(T* at, T value) {
    std::atomic_ref target(*at);
    T old = target.load(std::memory_order_relaxed);
    while (old < value && !target.compare_exchange_weak(old, value, std::memory_order_relaxed)) {}
    return old;
}

template <class T> T atomicCAS(T* at, T expected, T value) {
    std::atomic_ref(*at).compare_exchange_strong(expected, value, std::memory_order_relaxed);
    return expected;
}
