// Shared memory, asynchronous copies and numbered barriers.

__device__ __forceinline__ char* dynamic_shared() {
    extern __shared__ __align__(16) char bytes[];
    return bytes;
}

// Start a copy of four bytes from global to shared memory; it has landed after wait_for_copies().
__device__ __forceinline__ void copy_async(float* shared, const float* global) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"((unsigned)__cvta_generic_to_shared(shared)), "l"(global));
#else
    *shared = *global;
#endif
}

__device__ __forceinline__ void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// A barrier, numbered 1 to 3, for some of the warps, or for warps that reach it from different places in the code.
template <int BARRIER, int THREADS>
__device__ __forceinline__ void meet() {
    asm volatile("bar.sync %0, %1;" ::"n"(BARRIER), "n"(THREADS) : "memory");
}
