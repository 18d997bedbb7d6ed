// The likelihoods of ops/pbp/likelihoods.py. The sweep finds one by its name in this namespace.
//
// Each takes a `Row`, does the work that the outputs share, and returns a function from an output's index to its
// `Evidence`. A likelihood with noises gives the derivative by noise k with output k.

struct Evidence {
    float slope, curvature;  // of log Z, by the output's mean
    float d_noise;           // the derivative of log Z by the logarithm of the noise variance
};

__device__ __forceinline__ float clip(float value, float limit) { return fminf(fmaxf(value, -limit), limit); }

__device__ __forceinline__ Evidence normal_evidence(float y, Moments out, float noise) {
    const float root = rsqrtf(out.var + noise);
    const float slope = clip((y - out.mean) * root, MAX_ERROR) * root;
    return {slope, root * root, 0.5f * noise * (slope * slope - root * root)};
}

namespace likelihoods {

__device__ __forceinline__ auto gaussian(Row row) {
    return [=](int k) { return normal_evidence(row.targets[k], row.output(k), row.noises[k]); };
}

__device__ __forceinline__ auto heteroscedastic(Row row) {
    return [=](int k) {
        const int target = k < TARGETS ? k : k - TARGETS;
        const Moments log_noise = row.output(TARGETS + target);
        const float centre = clip(log_noise.mean, MAX_LOG_NOISE);
        const float noise = row.noises[target] * expf(centre);
        const Evidence seen = normal_evidence(row.targets[target], row.output(target), noise);
        const float share = noise * seen.curvature;
        const float information = share * (0.5f * share + fmaxf(seen.d_noise, 0)) + LOG_NOISE_PULL;
        const float damping = 1 / (1 + log_noise.var * information);
        return k < TARGETS ? seen : Evidence{(seen.d_noise - LOG_NOISE_PULL * centre) * damping, information * damping};
    };
}

__device__ __forceinline__ auto probit(Row row) {
    return [=](int k) {
        const Moments out = row.output(k);
        const float scale = (2 * row.targets[0] - 1) * rsqrtf(1 + out.var);
        const float z = out.mean * scale;
        const float pdf = normal_pdf(z);
        const float mills = mills_ratio(fabsf(z));
        const float hazard = z > 0 ? pdf / (1 - pdf * mills) : 1 / mills;
        return Evidence{hazard * scale, clip(hazard * (hazard + z), 1) * scale * scale};
    };
}

__device__ __forceinline__ auto softmax(Row row) {
    const int y = min(unsigned(row.targets[0]), OUTPUTS - 1u);
    const Moments truth = row.output(y);
    const auto scale = [=](int k) { return (k != y) * rsqrtf(1 + 0.39269908f * (truth.var + row.output(k).var)); };
    const auto margin = [=](int k) { return (row.output(k).mean - truth.mean) * scale(k); };
    const float top = row.max(margin);
    const auto odds = [=](int k) { return expf(margin(k) - top); };
    const float inverse_total = 1 / row.sum(odds);
    const float first = inverse_total * row.sum([=](int k) { return odds(k) * scale(k); });
    const float second = inverse_total * row.sum([=](int k) { return odds(k) * scale(k) * scale(k); });
    return [=](int k) {
        const float p = odds(k) * inverse_total;
        const Evidence of_rival = {-p * scale(k), p * (1 - p) * scale(k) * scale(k)};
        return k == y ? Evidence{first, second - first * first} : of_rival;
    };
}

}  // namespace likelihoods
