// The likelihoods: the slope and curvature of one row's log Z by the mean of each output.

// Short loops over the outputs are unrolled, which keeps their arrays in registers.
__device__ constexpr int unrolled(int count) { return count <= 32 ? count : 1; }

struct Bend { float slope, curvature; };

// What one target says about its mean, its log noise, and the logarithm of its base noise.
struct Evidence {
    Bend mean, log_noise;
    float d_noise;
};

__device__ __forceinline__ float clip(float value, float limit) { return fminf(fmaxf(value, -limit), limit); }

__device__ __forceinline__ Evidence gaussian(float y, Moments out, float noise) {
    const float root = rsqrtf(out.var + noise), slope = clip((y - out.mean) * root, MAX_ERROR) * root;
    return {{slope, root * root}, {}, 0.5f * noise * (slope * slope - root * root)};
}

__device__ __forceinline__ Evidence heteroscedastic(float y, Moments out, Moments log_noise, float base) {
    const float centre = clip(log_noise.mean, MAX_LOG_NOISE), noise = base * expf(centre);
    const Evidence seen = gaussian(y, out, noise);
    const float share = noise * seen.mean.curvature;
    const float information = share * (0.5f * share + fmaxf(seen.d_noise, 0)) + LOG_NOISE_PULL;
    const float damping = 1 / (1 + log_noise.var * information);
    return {seen.mean, {(seen.d_noise - LOG_NOISE_PULL * centre) * damping, information * damping}, seen.d_noise};
}

__device__ __forceinline__ Bend probit(float y, Moments out) {
    const float scale = (2 * y - 1) * rsqrtf(1 + out.var), z = out.mean * scale;
    const float pdf = normal_pdf(z), mills = mills_ratio(fabsf(z)), hazard = z > 0 ? pdf / (1 - pdf * mills) : 1 / mills;
    return {hazard * scale, clip(hazard * (hazard + z), 1) * scale * scale};
}

template <int CLASSES>
__device__ __forceinline__ void softmax(int y, const Moments* out, Bend* bends) {
    Moments truth = {};
    float scale[CLASSES], odds[CLASSES], top = 0, total = 0, first = 0, second = 0;
#pragma unroll(unrolled(CLASSES))
    for (int k = 0; k < CLASSES; k++) truth += Moments{(k == y) * out[k].mean, (k == y) * out[k].var};
#pragma unroll(unrolled(CLASSES))
    for (int k = 0; k < CLASSES; k++) {
        scale[k] = k == y ? 0 : rsqrtf(1 + 0.39269908f * (truth.var + out[k].var));
        odds[k] = (out[k].mean - truth.mean) * scale[k];
        top = fmaxf(top, odds[k]);
    }
#pragma unroll(unrolled(CLASSES))
    for (int k = 0; k < CLASSES; k++) {
        odds[k] = expf(odds[k] - top);
        total += odds[k], first += odds[k] * scale[k], second += odds[k] * scale[k] * scale[k];
    }
    first /= total, second /= total;
#pragma unroll(unrolled(CLASSES))
    for (int k = 0; k < CLASSES; k++) {
        const float p = odds[k] / total;
        bends[k] = k == y ? Bend{first, second - first * first} : Bend{-p * scale[k], p * (1 - p) * scale[k] * scale[k]};
    }
}

// Target k of a regression; `output(i)` gives the moments of output i.
template <class Outputs>
__device__ __forceinline__ Evidence observe_target(int k, float y, float noise, Outputs output) {
    if constexpr (LIKELIHOOD == GAUSSIAN) return gaussian(y, output(k), noise);
    else return heteroscedastic(y, output(k), output(NOISES + k), noise);
}

template <int OUTPUTS>
__device__ __forceinline__ void differentiate(const float* y, const float* noise, const Moments* out, Bend* bends) {
    if constexpr (LIKELIHOOD == PROBIT) bends[0] = probit(y[0], out[0]);
    if constexpr (LIKELIHOOD == SOFTMAX) softmax<OUTPUTS>(y[0], out, bends);
#pragma unroll(unrolled(OUTPUTS))
    for (int k = 0; k < NOISES; k++) {
        const Evidence evidence = observe_target(k, y[k], noise[k], [&](int i) { return out[i]; });
        bends[k] = evidence.mean;
        if constexpr (LIKELIHOOD == HETEROSCEDASTIC) bends[NOISES + k] = evidence.log_noise;
    }
}

// ops.pbp.likelihoods.repeats
template <int OUTPUTS>
__device__ __forceinline__ float repeats(float weight, const Moments* out, const Bend* bends) {
    float explained = 0;
#pragma unroll(unrolled(OUTPUTS))
    for (int k = 0; k < OUTPUTS; k++) explained = fmaxf(explained, out[k].var * bends[k].curvature);
    return weight / fmaxf(1 + (weight - 1) * explained, 1e-6f);
}
