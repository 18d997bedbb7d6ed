// The layers of the exact sweep. A layer's `absorb` runs it forward, calls what is above it, and then runs it backward
// and updates it. So the first layer's takes a row through the whole network.

__device__ __forceinline__ Moments product(Moments weight, Moments z, Moments sum) {
    return {sum.mean + weight.mean * z.mean, sum.var + weight.var * (z.mean * z.mean + z.var) + weight.mean * weight.mean * z.var};
}

// Add one weight's share to its input's delta, and update the weight.
__device__ __forceinline__ void backward(Context& c, Moments& weight, Moments z, Moments delta, Moments& below, bool counts = true) {
    const float twice = 2 * delta.var * weight.var;
    below += {delta.mean * weight.mean + twice * z.mean, delta.var * (weight.mean * weight.mean + weight.var)};
    const float shift = delta.mean * weight.var * z.mean + twice * weight.mean * z.var;
    c.update(weight, shift, c.square(shift) - twice * weight.var * (z.mean * z.mean + z.var), counts);
}

// Wait for the outputs, and return a function from an output's index to its delta. Every warp evaluates the
// likelihood, which is quicker than one that does and a second barrier.
__device__ __forceinline__ auto meet_likelihood(Context& c) {
    meet<EVERYONE, THREADS>();
    const Row row = c.row();
    const auto evidence = likelihoods::LIKELIHOOD(row);
    float repeats = 1;  // ops.pbp.likelihoods.repeats
    if constexpr (WEIGHTED) {
        const float explained = fmaxf(row.max([=](int k) { return row.output(k).var * evidence(k).curvature; }), 0);
        repeats = c.weight() / fmaxf(1 + (c.weight() - 1) * explained, 1e-6f);
    }
    c.inverse_repeats = 1 / fmaxf(repeats, 1e-20f);
    return [=, &c](int k) {
        const Evidence seen = evidence(k);
        return Layout<HIDDEN>::scaled(c, {repeats * seen.slope, 0.5f * repeats * (seen.slope * seen.slope - seen.curvature)});
    };
}

// A few outputs. The threads of each unit below hold the weights that it feeds, so nothing crosses shared memory but
// the warps' sums.
template <int L>
struct ThinOutputLayer {
    using Own = Layout<L>;
    Tile<L> tile;

    template <bool LOADING>
    __device__ __forceinline__ void exchange(Context& c, float* mean, float* var) { tile.template exchange<LOADING>(c, mean, var); }

    __device__ __forceinline__ void absorb(Context& c, const Rectified* in, Moments* d_in) {
        constexpr int UNROLL = HOMES[L] == REGISTERS ? OUTPUTS : unrolled(OUTPUTS);
#pragma unroll(UNROLL)
        for (int k = 0; k < OUTPUTS; k++) {
            Moments sum = {};
#pragma unroll(Own::UNROLL_UNITS)
            for (int u = 0; u < Own::UNITS; u++) sum = product(tile.at(c, u, k), in[u].out, sum);
            sum = sum_lanes<Own::SPLIT, 32>(Own::scaled(c, sum));
            if (threadIdx.x % 32 == 0) c.output_parts()[k * WARPS + threadIdx.x / 32] = sum;
        }
        const auto delta_of = meet_likelihood(c);
#pragma unroll(UNROLL)
        for (int k = 0; k < OUTPUTS; k++) {
            const Moments delta = delta_of(k);
#pragma unroll(Own::UNROLL_UNITS)
            for (int u = 0; u < Own::UNITS; u++) backward(c, tile.at(c, u, k), in[u].out, delta, d_in[u], Own::part() == 0);
        }
    }
};

// The units of any other output layer: from their whole sums to their deltas.
template <int L>
struct OutputUnits {
    using Own = Layout<L>;

    template <bool LOADING>
    __device__ __forceinline__ void exchange(Context&, float*, float*) {}

    __device__ __forceinline__ void find_deltas(Context& c, const Moments* sums, Moments* deltas) {
#pragma unroll(Own::UNROLL_UNITS)
        for (int u = 0; u < Own::UNITS; u++)
            if (Own::part() == 0 && Own::unit(u) < OUTPUTS) c.output_parts()[Own::unit(u)] = Own::scaled(c, sums[u]);
        const auto delta_of = meet_likelihood(c);
#pragma unroll(Own::UNROLL_UNITS)
        for (int u = 0; u < Own::UNITS; u++) {
            const Moments delta = delta_of(min(Own::unit(u), OUTPUTS - 1));
            deltas[u] = Own::unit(u) < OUTPUTS ? delta : Moments{};
        }
    }
};

template <int L> struct ReluUnits;
template <int L, class Units> struct DenseLayer;
template <int L, bool IS_LAST = L == HIDDEN, bool IS_THIN = THIN_OUTPUT> struct Later { using Layer = DenseLayer<L, ReluUnits<L>>; };
template <int L> struct Later<L, true, false> { using Layer = DenseLayer<L, OutputUnits<L>>; };
template <int L> struct Later<L, true, true> { using Layer = ThinOutputLayer<L>; };

// The units of a hidden layer: from their whole sums, through all the layers above, to their deltas.
template <int L>
struct ReluUnits {
    using Own = Layout<L>;
    typename Later<L + 1>::Layer above;

    template <bool LOADING>
    __device__ __forceinline__ void exchange(Context& c, float* mean, float* var) { above.template exchange<LOADING>(c, mean, var); }

    __device__ __forceinline__ void find_deltas(Context& c, const Moments* sums, Moments* deltas) {
        Rectified units[Own::UNITS];
#pragma unroll(Own::UNROLL_UNITS)
        for (int u = 0; u < Own::UNITS; u++) {
            units[u] = rectify(Own::scaled(c, sums[u]));
            deltas[u] = {};
        }
        above.absorb(c, units, deltas);
#pragma unroll(Own::UNROLL_UNITS)
        for (int u = 0; u < Own::UNITS; u++) deltas[u] = Own::scaled(c, rectify_backward(units[u], deltas[u]));
    }
};

// A layer whose inputs come, and whose inputs' deltas go, through shared memory.
template <int L, class Units>
struct DenseLayer {
    using Own = Layout<L>;
    using Below = Layout<L - 1>;
    static constexpr int SLOTS = INPUT_SLOTS[L], START = INPUTS_AT[L], WARP_UNITS = 32 / Own::SPLIT;
    Tile<L> tile;
    Units units;

    template <bool LOADING>
    __device__ __forceinline__ void exchange(Context& c, float* mean, float* var) {
        tile.template exchange<LOADING>(c, mean, var);
        units.template exchange<LOADING>(c, mean, var);
    }

    __device__ __forceinline__ void absorb(Context& c, const Rectified* in, Moments* d_in) {
        Moments* inputs = (Moments*)(c.scratch + START);
        Moments* warp_sums = inputs + SLOTS;
#pragma unroll(Below::UNROLL_UNITS)
        for (int u = 0; u < Below::UNITS; u++)
            if (Below::part() == 0) inputs[Below::unit(u)] = in[u].out;
        meet<ALL_WORKERS, WORKERS>();

        Moments sums[Own::UNITS], deltas[Own::UNITS];
#pragma unroll(Own::UNROLL_UNITS)
        for (int u = 0; u < Own::UNITS; u++) sums[u] = forward(c, u, inputs);
        units.find_deltas(c, sums, deltas);

        const auto post = [&](int first, Moments sum) {
            const int k = first + threadIdx.x % 32 / Own::SPLIT;
            if (k < Own::COLUMNS) warp_sums[threadIdx.x / 32 * SLOTS + Own::input(k)] = sum;
        };
        constexpr int REST = Own::COLUMNS % WARP_UNITS, WHOLE = Own::COLUMNS - REST;
#pragma unroll(HOMES[L] == REGISTERS ? Own::COLUMNS : 1)
        for (int first = 0; first < WHOLE; first += WARP_UNITS)
            post(first, backward_columns<WARP_UNITS, WARP_UNITS>(c, first, inputs, deltas));
        if constexpr (REST > 0) post(WHOLE, backward_columns<WARP_UNITS, REST>(c, WHOLE, inputs, deltas));
        meet<ALL_WORKERS, WORKERS>();
#pragma unroll(Below::UNROLL_UNITS)
        for (int u = 0; u < Below::UNITS; u++)
#pragma unroll
            for (int warp = 0; warp < WARPS; warp++) d_in[u] += warp_sums[warp * SLOTS + Below::unit(u)];
    }

    __device__ __forceinline__ Moments forward(Context& c, int u, const Moments* inputs) {
        Moments chain = {}, other_chain = {};  // two, in turn, hide the latency of an addition
#pragma unroll(Tile<L>::UNROLL)
        for (int k = 0; k < Own::COLUMNS; k++) {
            const Moments next = product(tile.at(c, u, k), inputs[Own::input(k)], chain);
            chain = other_chain;
            other_chain = next;
        }
        chain += other_chain;
        return sum_lanes<1, Own::SPLIT>(chain);
    }

    // Update COUNT columns, of which the first REAL exist, and give each of COUNT units' threads the sum, over those
    // units, of one column's delta. Halving the columns at each exchange takes one shuffle a column instead of one for
    // every level of the tree.
    template <int COUNT, int REAL>
    __device__ __forceinline__ Moments backward_columns(Context& c, int first, const Moments* inputs, const Moments* deltas) {
        Moments sum = {};
        if constexpr (REAL > 0 && COUNT == 1) {
#pragma unroll(Own::UNROLL_UNITS)
            for (int u = 0; u < Own::UNITS; u++) backward(c, tile.at(c, u, first), inputs[Own::input(first)], deltas[u], sum);
        } else if constexpr (REAL > 0) {
            constexpr int HALF = COUNT / 2;
            const Moments low = backward_columns<HALF, REAL>(c, first, inputs, deltas);
            const Moments high = backward_columns<HALF, REAL - HALF>(c, first + HALF, inputs, deltas);
            const bool upper = threadIdx.x & HALF * Own::SPLIT;
            sum = upper ? high : low;
            sum += from_lane(upper ? low : high, HALF * Own::SPLIT);
        }
        return sum;
    }
};

// Its inputs are certain, so it needs no delta recursion and its update is cheaper. If it is too large for one memory,
// it takes what the other layers leave of each.
struct FirstLayer {
    using Own = Layout<0>;
    Tile<0, REGISTERS> in_registers;
    Tile<0, SHARED> in_shared;
    Tile<0, GLOBAL> in_global;
    ReluUnits<0> units;

    template <bool LOADING>
    __device__ __forceinline__ void exchange(Context& c, float* mean, float* var) {
        in_registers.exchange<LOADING>(c, mean, var);
        in_shared.exchange<LOADING>(c, mean, var);
        in_global.exchange<LOADING>(c, mean, var);
        units.exchange<LOADING>(c, mean, var);
    }

    __device__ __forceinline__ void absorb(Context& c) {
        Moments sums[Own::UNITS], deltas[Own::UNITS];
        float steps[KEEP_STEPS ? Own::UNITS * Own::COLUMNS : 1];  // variance times input, if there are registers to spare
#pragma unroll(Own::UNROLL_UNITS)
        for (int u = 0; u < Own::UNITS; u++) {
            Moments sum = {};
            for_weights<false>(c, u, [&](Moments weight, float x, int k) {
                const float step = steps[KEEP_STEPS ? u * Own::COLUMNS + k : 0] = weight.var * x;
                sum += {weight.mean * x, step * x};
            });
            sums[u] = sum_lanes<1, Own::SPLIT>(sum);
        }
        units.find_deltas(c, sums, deltas);
#pragma unroll(Own::UNROLL_UNITS)
        for (int u = 0; u < Own::UNITS; u++) {
            const float slope = deltas[u].mean;
            const float curvature = c.square(slope) - 2 * deltas[u].var;
            if (curvature * sums[u].var < 0.99f)  // none of the unit's variances can turn negative
                for_weights<true>(c, u, [&](Moments& weight, float x, int k) {
                    const float step = KEEP_STEPS ? steps[u * Own::COLUMNS + k] : weight.var * x;
                    weight += {step * slope, -step * curvature * step};
                });
            else
                for_weights<true>(c, u, [&](Moments& weight, float x, int) {
                    c.update(weight, weight.var * x * slope, weight.var * x * curvature * (weight.var * x));
                });
        }
    }

    // Call `action(weight, input, column)` on each of this thread's weights of unit u.
    template <bool UPDATING, class Action>
    __device__ __forceinline__ void for_weights(Context& c, int u, Action action) {
        for_tile<UPDATING, 4>(c, in_registers, u, action);
        for_tile<UPDATING, 8>(c, in_shared, u, action);
        for_tile<UPDATING, 16>(c, in_global, u, action);
    }

    template <bool UPDATING, int BATCH, int HOME, class Action>
    __device__ __forceinline__ static void for_tile(Context& c, Tile<0, HOME>& tile, int u, Action action) {
        constexpr int COUNT = Tile<0, HOME>::COUNT, REST = COUNT % BATCH;
#pragma unroll(HOME == REGISTERS ? Tile<0, HOME>::UNROLL : UPDATING ? 1 : 2)
        for (int k = 0; k < COUNT - REST; k += BATCH) for_batch<UPDATING, BATCH>(c, tile, u, k, action);
        if constexpr (REST > 0) for_batch<UPDATING, REST>(c, tile, u, COUNT - REST, action);
    }

    // All loads come before any store, so that the batch waits for its memory only once.
    template <bool UPDATING, int COUNT, int HOME, class Action>
    __device__ __forceinline__ static void for_batch(Context& c, Tile<0, HOME>& tile, int u, int first, Action action) {
        const int column = Tile<0, HOME>::FIRST + first;
        const float4* inputs = (const float4*)(c.staged + Own::input(0)) + column / 4 * Own::SPLIT;
        Moments weights[COUNT];
#pragma unroll
        for (int k = 0; k < COUNT; k++) weights[k] = tile.at(c, u, first + k);
#pragma unroll
        for (int k = 0; k < COUNT; k += 4) {
            const float4 x = inputs[k / 4 * Own::SPLIT];
            action(weights[k], x.x, column + k);
            action(weights[k + 1], x.y, column + k + 1);
            action(weights[k + 2], x.z, column + k + 2);
            action(weights[k + 3], x.w, column + k + 3);
        }
#pragma unroll
        for (int k = 0; k < (UPDATING ? COUNT : 0); k++) tile.at(c, u, first + k) = weights[k];
    }
};
