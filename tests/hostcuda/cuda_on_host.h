// Enough of CUDA to run a .cu file on the host. Blocks run in turn and each thread is a fiber.
// A warp runs until it blocks, and odd launches take warps and lanes backwards, so a missing barrier shows.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __shared__ static
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))

struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(16) double2 { double x, y; };
static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;

using std::isfinite, std::isnan, std::max, std::min;
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
inline float rsqrt(float x) { return 1 / std::sqrt(x); }
inline double rsqrt(double x) { return 1 / std::sqrt(x); }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
template <class T> T atomicAdd(T* at, T value) { return std::exchange(*at, *at + value); }
template <class T> T atomicMax(T* at, T value) { return std::exchange(*at, max(*at, value)); }

namespace host {
constexpr size_t STACK_BYTES = 1 << 17;
struct Barrier { unsigned arrived = 0, generation = 0; unsigned long long slots[2][32] = {}; };
struct Fiber {
    ucontext_t start;
    jmp_buf resume;  // cheaper than swapcontext, which makes a system call
    bool started = false, done = false;
    Barrier* barrier = nullptr;
    unsigned generation = 0;
    std::vector<std::pair<float*, float>> copies;
};
static std::vector<Fiber> fibers;
static std::vector<Barrier> warp_barriers;
static Barrier block_barrier, meetings[4];
static std::vector<float4> shared;
static std::function<void()> body;
static jmp_buf scheduler;

inline void wait(Barrier& barrier, unsigned expected) {
    Fiber& self = fibers[threadIdx.x];
    self.barrier = &barrier;
    self.generation = barrier.generation;
    if (++barrier.arrived == expected) barrier.arrived = 0, barrier.generation++;
    if (!_setjmp(self.resume)) _longjmp(scheduler, 1);
}

inline Barrier& barrier_of(unsigned mask) { return warp_barriers[threadIdx.x / 32 * 32 + __builtin_ctz(mask)]; }

// Publish `value` to the lanes of `mask`, and return what all of them published.
template <class T> const unsigned long long* publish(unsigned mask, T value) {
    Barrier& barrier = barrier_of(mask);
    unsigned long long* slots = barrier.slots[barrier.generation & 1];
    slots[threadIdx.x % 32] = 0;
    std::memcpy(&slots[threadIdx.x % 32], &value, sizeof value);
    wait(barrier, __builtin_popcount(mask));
    return slots;
}

static void enter() {
    body();
    fibers[threadIdx.x].done = true;
    _longjmp(scheduler, 1);
}

__attribute__((noinline)) static bool step(unsigned thread) {
    Fiber& fiber = fibers[thread];
    if (fiber.done || (fiber.barrier && fiber.barrier->generation == fiber.generation)) return false;
    threadIdx.x = thread;
    if (_setjmp(scheduler)) return true;
    if (std::exchange(fiber.started, true)) _longjmp(fiber.resume, 1);
    return setcontext(&fiber.start);
}

// False if the block deadlocks.
static bool run_block(char* stacks, size_t shared_bytes, bool backwards) {
    const unsigned threads = blockDim.x, warps = (threads + 31) / 32;
    fibers.assign(threads, {});
    warp_barriers.assign(warps * 32, {});
    block_barrier = meetings[1] = meetings[2] = meetings[3] = {};
    shared = std::vector<float4>((shared_bytes + 15) / 16, {NAN, NAN, NAN, NAN});
    for (unsigned t = 0; t < threads; t++) {
        getcontext(&fibers[t].start);
        fibers[t].start.uc_stack = {stacks + t * STACK_BYTES, 0, STACK_BYTES};
        makecontext(&fibers[t].start, enter, 0);
    }
    for (bool moving = true; std::exchange(moving, false);)
        for (unsigned w = 0; w < warps; w++)
            for (bool warp_moving = true; std::exchange(warp_moving, false);)
                for (unsigned lane = 0; lane < 32; lane++) {
                    unsigned t = backwards ? warps * 32 - 1 - (w * 32 + lane) : w * 32 + lane;
                    if (t < threads && step(t)) moving = warp_moving = true;
                }
    return std::all_of(fibers.begin(), fibers.end(), [](Fiber& fiber) { return fiber.done; });
}

// NumPy's letter for what the launcher must pass.
template <class T> constexpr char kind = sizeof(T) != 8 ? '?' : std::is_pointer_v<T> ? 'u' : std::is_integral_v<T> ? 'i' : 'f';

template <class... A, size_t... I>
const char* launch(void (*kernel)(A...), std::index_sequence<I...>, unsigned blocks, unsigned threads,
                   size_t shared_bytes, const char* kinds, const char* arguments, bool backwards) {
    const char expected[] = {kind<A>..., 0};
    if (std::strcmp(kinds, expected)) return "the arguments do not match the kernel's parameters";
    body = [&] { kernel(*(const A*)(arguments + 8 * I)...); };
    gridDim.x = blocks, blockDim.x = threads;
    std::unique_ptr<char[]> stacks(new char[threads * STACK_BYTES]);
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
        if (!run_block(stacks.get(), shared_bytes, backwards)) return "deadlock: a barrier or shuffle lacks some threads";
    return nullptr;
}

template <class... A> auto indices(void (*)(A...)) { return std::index_sequence_for<A...>(); }
}  // namespace host

#define EXPORT_KERNEL(kernel)                                                                                   \
    extern "C" const char* run(unsigned blocks, unsigned threads, unsigned shared_bytes, const char* kinds,     \
                               const char* arguments, int backwards) {                                          \
        return host::launch(kernel, host::indices(kernel), blocks, threads, shared_bytes, kinds, arguments, backwards); \
    }

inline void __syncthreads() { host::wait(host::block_barrier, blockDim.x); }
inline void __syncwarp(unsigned mask = ~0u) { host::wait(host::barrier_of(mask), __builtin_popcount(mask)); }

inline int __syncthreads_or(int vote) {
    auto& any = host::block_barrier.slots[0][0];
    any |= vote != 0;
    __syncthreads();
    int result = any;
    __syncthreads();
    any = 0;
    __syncthreads();
    return result;
}

template <class T> T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
    int lane = threadIdx.x % 32 / width * width + (source & (width - 1));
    std::memcpy(&value, host::publish(mask, value) + lane, sizeof value);
    return value;
}

template <class T> T __shfl_xor_sync(unsigned mask, T value, int flip) { return __shfl_sync(mask, value, threadIdx.x ^ flip); }

inline int __any_sync(unsigned mask, int vote) {
    const unsigned long long* votes = host::publish(mask, vote);
    for (int lane = 0; lane < 32; lane++)
        if (mask >> lane & 1 && votes[lane]) return 1;
    return 0;
}

// The host's versions of kernels/cuda/intrinsics.cuh. A copy lands as late as it may.
inline char* dynamic_shared() { return (char*)host::shared.data(); }
template <int BARRIER, int THREADS> void meet() { host::wait(host::meetings[BARRIER], THREADS); }

inline void copy_async(float* shared, const float* global) {
    *shared = NAN;
    host::fibers[threadIdx.x].copies.emplace_back(shared, *global);
}

inline void wait_for_copies() {
    for (auto [at, value] : std::exchange(host::fibers[threadIdx.x].copies, {})) *at = value;
}
