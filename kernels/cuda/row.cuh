// What a likelihood can see of a row, once every warp has posted its part of the outputs.

constexpr int OUTPUTS = SIZES[HIDDEN + 1], WARPS = WORKERS / 32;
constexpr int OUTPUT_PARTS = THIN_OUTPUT ? WARPS : 1;

// Short loops are unrolled, which keeps their arrays in registers.
__device__ constexpr int unrolled(int count) { return count <= 32 ? count : 1; }

struct Row {
    const float* targets;
    const float* noises;   // their variances
    const Moments* parts;  // (OUTPUTS, OUTPUT_PARTS)

    __device__ __forceinline__ Moments output(int k) const {
        Moments total = parts[k * OUTPUT_PARTS];
#pragma unroll
        for (int part = 1; part < OUTPUT_PARTS; part++) total += parts[k * OUTPUT_PARTS + part];
        return total;
    }

    // These reduce `term(k)` over the outputs. All lanes of a warp must call them together.
    template <class Term>
    __device__ __forceinline__ float sum(Term term) const {
        return reduce(term, 0, [](float a, float b) { return a + b; });
    }

    template <class Term>
    __device__ __forceinline__ float max(Term term) const {
        return reduce(term, -3e38f, [](float a, float b) { return fmaxf(a, b); });
    }

    // Each thread walks through a few outputs by itself. More are spread over the lanes.
    template <class Term, class Combine>
    __device__ __forceinline__ static float reduce(Term term, float identity, Combine combine) {
        constexpr int LANES = OUTPUTS <= 6 ? 1 : OUTPUTS <= 8 ? 8 : OUTPUTS <= 16 ? 16 : 32;
        constexpr int TURNS = (OUTPUTS + LANES - 1) / LANES;
        float result;
#pragma unroll(TURNS <= 8 ? TURNS : 4)
        for (int turn = 0; turn < TURNS; turn++) {
            const int k = turn * LANES + threadIdx.x % LANES;
            const float value = term(min(k, OUTPUTS - 1));
            const float counted = k < OUTPUTS ? value : identity;
            result = turn ? combine(result, counted) : counted;
        }
#pragma unroll
        for (int flip = 1; flip < LANES; flip *= 2) result = combine(result, __shfl_xor_sync(~0u, result, flip));
        return result;
    }
};
