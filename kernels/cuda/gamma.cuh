// A Gamma posterior on a precision. Each increment is computed in float32, without cancellation, and added in float64.
struct Gamma {
    double a, b;

    __device__ float variance() const { return float(b) / float(a - 1); }

    // ops.pbp.adf.absorb_precision, with square roots in place of its logarithms.
    __device__ void absorb(float var, float error, bool guarded) {
        const float shape = a, rate = b, per_a = 1 / shape, per_next = 1 / (shape + 1), noise = variance();
        const float t0 = var + noise, t1 = var + rate * per_a, t2 = var + rate * per_next;
        const float drop = noise * per_a / t0, h2 = rate * per_next * per_a, bow = 2 * t1 * per_next;
        const float surprise = fminf(0.5f * error * error * drop / t1, guarded ? 1 : 30);
        const float second = scaled_expm1(drop * ((h2 - bow) / t2), surprise * ((bow - 2 * h2) / t2));
        const float excess = fminf((shape + 1) * second, guarded ? fmaxf(shape / 2 - 1, 0) : 1e30f);
        const float kept = 1 / (1 + excess);
        a -= shape * excess * kept;
        b += rate * (scaled_expm1(-drop, surprise) - excess) * kept;
    }

    __device__ void absorb_log_noise(float count, float d_log_noise) {
        b += variance() * fmaxf(count / 2 + d_log_noise, 0);
        a += count / 2;
    }

    // sqrt(1 + x) exp(y) - 1
    __device__ static float scaled_expm1(float x, float y) {
        const float root = sqrtf(1 + x);
        return x / (1 + root) + root * expm1f(y);
    }
};
