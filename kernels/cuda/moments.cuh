// The moments of a ReLU and their derivatives.

// A mean and a variance, or the derivatives of log Z by them.
struct __align__(8) Moments {
    float mean, var;
    __device__ void operator+=(Moments other) { mean += other.mean, var += other.var; }
};

struct Rectified {
    Moments out;
    float cdf, density;  // of the input, at zero
};

__device__ __forceinline__ Moments from_lane(Moments own, int flip) {
    return {__shfl_xor_sync(~0u, own.mean, flip), __shfl_xor_sync(~0u, own.var, flip)};
}

// The sum over the lanes that differ only in the bits from LOW up to HIGH.
template <int LOW, int HIGH>
__device__ __forceinline__ Moments sum_lanes(Moments own) {
#pragma unroll
    for (int flip = LOW; flip < HIGH; flip *= 2) own += from_lane(own, flip);
    return own;
}

__device__ __forceinline__ float normal_pdf(float t) { return 0.39894228f * expf(-0.5f * t * t); }

// Phi(-t) / phi(t) for t >= 0.
__device__ __forceinline__ float mills_ratio(float t) {
    const float u = 1 / (1 + 0.25f * t), square = u * u;
    const float low = (MILLS[0] + u * MILLS[1]) + square * (MILLS[2] + u * MILLS[3]);
    const float high = (MILLS[4] + u * MILLS[5]) + square * (MILLS[6] + u * MILLS[7]);
    return u * (low + square * square * high);
}

__device__ __forceinline__ Rectified rectify(Moments in) {
    const float var = fmaxf(in.var, 1e-30f), inverse = rsqrtf(var), t = fminf(fabsf(in.mean) * inverse, 12);
    const float pdf = normal_pdf(t), tail = pdf * mills_ratio(t);
    const float excess = pdf - t * tail, cdf = in.mean > 0 ? 1 - tail : tail;
    return {{fmaxf(in.mean, 0) + var * inverse * excess, var * (cdf - excess * (t + excess))}, cdf, pdf * inverse};
}

__device__ __forceinline__ Moments rectify_backward(Rectified unit, Moments delta) {
    return {delta.mean * unit.cdf + delta.var * (2 * unit.out.mean * (1 - unit.cdf)),
            delta.mean * (0.5f * unit.density) + delta.var * (unit.cdf - unit.out.mean * unit.density)};
}
