// The exact sweep. One block holds one network on the chip and absorbs its rows one at a time, while the next CHUNK
// rows are on their way. After the workers comes one warp that keeps the noise posteriors, off their critical path.

__device__ __forceinline__ float* staged(Context& c, int position) { return c.scratch + position % (2 * CHUNK) * ROW_SIZE; }

__device__ __forceinline__ void copy_floats(float* to, const float* from, int count) {
    for (int i = threadIdx.x % 32; i < count; i += 32)
        if constexpr (SCRATCH_HOME == SHARED) copy_async(to + i, from + i);
        else to[i] = from[i];
}

__device__ __forceinline__ void stage_chunk(Context& c, const Visit& visit, int turn, int start, int stop) {
    const int count = min(CHUNK, stop - start), lane = threadIdx.x % 32;
    const long long own = lane < count ? visit.row_at(start + lane, turn) : 0;
    for (int r = threadIdx.x / 32; r < count; r += WARPS) {
        const long long row = __shfl_sync(~0u, own, r);
        float* to = staged(c, start + r);
        copy_floats(to, visit.x + row * c.features, c.features);
        copy_floats(to + TARGETS_AT, visit.y + row * TARGETS, TARGETS);
        if (WEIGHTED && visit.weight) copy_floats(to + WEIGHT_AT, visit.weight + row, 1);
    }
}

template <bool STAGING, class Absorb>
__device__ __forceinline__ void for_rows(Context& c, const Visit& visit, int turn, int stop, Absorb absorb) {
    if (STAGING) stage_chunk(c, visit, turn, 0, stop);
    for (int start = 0; start < stop; start += CHUNK) {
        wait_for_copies();
        meet<EVERYONE, THREADS>();
        if (STAGING) stage_chunk(c, visit, turn, start + CHUNK, stop);
#pragma unroll 1
        for (int position = start; position < min(start + CHUNK, stop); position++) {
            c.staged = staged(c, position);
            c.parity = position % 2;
            absorb();
        }
    }
}

// Lane k keeps noises k, k + 32, and so on.
__device__ __forceinline__ void keep_noise(Context& c, const Visit& visit, int stop, Gamma* stored) {
    constexpr int EACH = NOISES / 32 + 1;
    Gamma noises[EACH];
    auto for_noises = [&](auto action) {
#pragma unroll(unrolled(EACH))
        for (int i = 0; i < EACH; i++)
            if (const int k = i * 32 + threadIdx.x % 32; k < NOISES) action(noises[i], k);
        __syncwarp();
    };
    for_noises([&](Gamma& noise, int k) { noise = stored[k]; });
    for_rows<false>(c, visit, 0, stop, [&] {
        for_noises([&](Gamma& noise, int k) { c.noises()[k] = noise.variance(); });
        meet<EVERYONE, THREADS>();
        const Row row = c.row();
        const auto evidence = likelihoods::LIKELIHOOD(row);
        for_noises([&](Gamma& noise, int k) {
            const Evidence seen = evidence(k);
            if (PUBLISHED_NOISE_UPDATE && c.weight() == 1) noise.absorb(row.output(k).var, seen.slope / seen.curvature, true);
            else noise.absorb_log_noise(c.weight(), c.weight() * seen.d_noise);
        });
    });
    for_noises([&](Gamma& noise, int k) { stored[k] = noise; });
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) sweep(
    float* mean, float* var, Gamma* noise, const Visit* visits, long long turn, const long long* stops,
    unsigned long long* skipped, float* workspace, long long features, double first_scale) {
    const size_t network = blockIdx.x;
    const int stop = stops[network];
    if (stop == 0) return;
    Context c = {(float*)dynamic_shared(), workspace + network * GLOBAL_SIZE};
    c.scratch = SCRATCH_HOME == SHARED ? c.shared : c.global;
    c.features = features, c.first_scale = first_scale;
    for (int i = threadIdx.x; i < SCRATCH_SIZE; i += THREADS)
        c.scratch[i] = i < 2 * CHUNK * ROW_SIZE && (i % ROW_SIZE == FEATURE_ROOM || i % ROW_SIZE == WEIGHT_AT);
    __syncthreads();
    if (threadIdx.x >= WORKERS) return keep_noise(c, visits[network], stop, noise + network * NOISES);

    FirstLayer layers;
    const size_t weights = WEIGHTS - (FEATURE_ROOM - features) * UNITS_OF_FIRST;
    mean += network * weights, var += network * weights;
    layers.exchange<true>(c, mean, var);
    for_rows<true>(c, visits[network], turn, stop, [&] { layers.absorb(c); });
    layers.exchange<false>(c, mean, var);
    if (c.skipped) atomicAdd(skipped + network, (unsigned long long)c.skipped);
}
