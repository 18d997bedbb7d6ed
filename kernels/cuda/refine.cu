// EP refinement of the prior, one warp a network. Only the Gamma posterior passes from weight to weight,
// so the lanes do the rest side by side.
extern "C" __global__ void __launch_bounds__(32) refine(
    float* mean, float* var, Gamma* priors, double* factors, long long weights, double least_precision) {
    mean += blockIdx.x * weights, var += blockIdx.x * weights, factors += blockIdx.x * 3 * weights;
    double *precisions = factors, *shapes = factors + weights, *rates = factors + 2 * weights;
    Gamma prior = priors[blockIdx.x];
    for (long long first = 0; first < weights; first += 32) {
        const long long i = min(first + threadIdx.x, weights - 1);
        const double pull = double(mean[i]) / var[i], precision = 1.0 / var[i] - precisions[i];
        const float cavity_var = 1 / precision, cavity_mean = pull / precision;
        const Gamma factor = {shapes[i], rates[i]};
        const bool informed = first + threadIdx.x < weights && precision > 1e-6;
        Gamma own_cavity = {}, own_posterior = {};
        for (int lane = 0; lane < 32; lane++) {
            const Gamma cavity = {prior.a - factor.a, prior.b - factor.b};
            if (lane == threadIdx.x && informed && cavity.a > 1 && cavity.b > 0) {
                own_cavity = prior = cavity;
                prior.absorb(cavity_var, cavity_mean, false);
                own_posterior = prior;
            }
            prior = {__shfl_sync(~0u, prior.a, lane), __shfl_sync(~0u, prior.b, lane)};
        }
        __syncwarp();  // every lane has read what some now write
        if (own_cavity.a == 0) continue;
        precisions[i] = fmax((own_cavity.a - 1) / own_cavity.b, least_precision);
        shapes[i] = own_posterior.a - own_cavity.a, rates[i] = own_posterior.b - own_cavity.b;
        var[i] = 1 / (precision + precisions[i]), mean[i] = pull / (precision + precisions[i]);
    }
    if (threadIdx.x == 0) priors[blockIdx.x] = prior;
}
