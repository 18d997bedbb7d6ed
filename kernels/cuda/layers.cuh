// The layers of the exact sweep. SPLIT neighbouring threads share a unit, each holding its share of the unit's weights.
// Every hidden layer has one more unit, which is always 1 and feeds the next layer's biases.
// A layer's `absorb` runs it forward, calls the layer above, and then runs it backward and updates it.

constexpr int OUTPUTS = SIZES[HIDDEN + 1], GROUPS = WORKERS / SPLIT, WARPS = WORKERS / 32;
constexpr float PADDING_VAR = 1e-30f;  // so that padding never counts as a skipped update
enum Barrier { EVERYONE = 1, ALL_WORKERS };

// What a thread knows as it absorbs a row.
struct Context {
    float *shared, *global, *scratch;
    const float* row;  // staged inputs, targets and weight
    int parity;        // picks one of two mailboxes, so that a row needs only one barrier for its outputs
    int skipped;
    float inverse_repeats;

    __device__ int part() const { return threadIdx.x % SPLIT; }
    __device__ int unit(int u) const { return u * GROUPS + threadIdx.x / SPLIT; }
    __device__ float weight() const { return WEIGHTED ? row[WEIGHT_AT] : 1; }
    // Deltas carry the row's repeats, so a square of them has one too many.
    __device__ float square(float delta) const { return WEIGHTED ? delta * inverse_repeats * delta : delta * delta; }
    __device__ float* noise() const { return scratch + NOISE_AT + parity * NOISES; }
    __device__ Moments* output_sums(int k) const { return (Moments*)(scratch + OUTPUTS_AT) + (parity * OUTPUTS + k) * WARPS; }

    __device__ Moments output(int k) const {
        Moments sum = output_sums(k)[0];
#pragma unroll
        for (int warp = 1; warp < WARPS; warp++) sum += output_sums(k)[warp];
        return sum;
    }

    __device__ void update(Moments& weight, float shift, float shrink, bool counts = true) {
        if (weight.var > shrink) weight = {weight.mean + shift, weight.var - shrink};
        else skipped += counts;
    }
};

// One thread's weights of layer L, in registers if they fit, else in shared memory, else in global memory.
template <int L>
struct Tile {
    static constexpr int INPUTS = SIZES[L] + 1, WIDTH = SIZES[L + 1], UNITS = UNITS_EACH[L], COLUMNS = COLUMNS_EACH[L];
    static constexpr int HOME = HOMES[L], START = WEIGHTS_AT[L], FLAT = FLAT_AT[L];
    static constexpr int UNROLL_UNITS = HOME == REGISTERS ? UNITS : 1, UNROLL = HOME == REGISTERS ? COLUMNS : 8;
    static constexpr float SCALE = SCALES[L];
    Moments registers[HOME == REGISTERS ? UNITS * COLUMNS : 1];

    __device__ __forceinline__ Moments& at(Context& c, int u, int k) {
        if constexpr (HOME == REGISTERS) return registers[u * COLUMNS + k];
        else return ((Moments*)((HOME == SHARED ? c.shared : c.global) + START))[(u * COLUMNS + k) * WORKERS + threadIdx.x];
    }

    // The first layer reads its inputs four at a time.
    __device__ static int column(Context& c, int k) { return L ? k * SPLIT + c.part() : (k / 4 * SPLIT + c.part()) * 4 + k % 4; }

    // The output layer is held transposed, by the threads of the units that feed it.
    template <bool LOADING>
    __device__ __forceinline__ void exchange(Context& c, float* mean, float* var) {
#pragma unroll(UNROLL_UNITS)
        for (int u = 0; u < UNITS; u++)
#pragma unroll(UNROLL)
            for (int k = 0; k < COLUMNS; k++) {
                const int j = L == HIDDEN ? k : c.unit(u), i = L == HIDDEN ? c.unit(u) : column(c, k), flat = FLAT + j * INPUTS + i;
                const bool real = j < WIDTH && i < INPUTS, makes_one = j == WIDTH && i == INPUTS - 1;
                if (LOADING) at(c, u, k) = real ? Moments{mean[flat], var[flat]} : Moments{makes_one ? 1 / SCALE : 0, PADDING_VAR};
                else if (real && (L < HIDDEN || c.part() == 0)) mean[flat] = at(c, u, k).mean, var[flat] = at(c, u, k).var;
            }
    }

    __device__ static Moments scaled(Moments sums) { return {sums.mean * SCALE, sums.var * (SCALE * SCALE)}; }
};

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

struct OutputLayer {
    using Own = Tile<HIDDEN>;
    Own tile;

    template <bool LOADING>
    __device__ __forceinline__ void exchange(Context& c, float* mean, float* var) { tile.exchange<LOADING>(c, mean, var); }

    __device__ __forceinline__ void absorb(Context& c, const Rectified* in, Moments* d_in) {
        constexpr int UNROLL = Own::HOME == REGISTERS ? OUTPUTS : unrolled(OUTPUTS);
#pragma unroll(UNROLL)
        for (int k = 0; k < OUTPUTS; k++) {
            Moments sum = {};
#pragma unroll(Own::UNROLL_UNITS)
            for (int u = 0; u < Own::UNITS; u++) sum = product(tile.at(c, u, k), in[u].out, sum);
            sum = sum_lanes<SPLIT, 32>(Own::scaled(sum));
            if (threadIdx.x % 32 == 0) c.output_sums(k)[threadIdx.x / 32] = sum;
        }
        meet<EVERYONE, THREADS>();

        // Every thread evaluates the likelihood, which is quicker than one that does and a second barrier.
        Moments out[OUTPUTS];
        Bend bends[OUTPUTS];
#pragma unroll(UNROLL)
        for (int k = 0; k < OUTPUTS; k++) out[k] = c.output(k);
        differentiate<OUTPUTS>(c.row + TARGETS_AT, c.noise(), out, bends);
        const float times = WEIGHTED ? repeats<OUTPUTS>(c.weight(), out, bends) : 1;
        c.inverse_repeats = 1 / fmaxf(times, 1e-20f);
#pragma unroll(UNROLL)
        for (int k = 0; k < OUTPUTS; k++) {
            const Bend bend = bends[k];
            const Moments delta = Own::scaled({times * bend.slope, 0.5f * times * (bend.slope * bend.slope - bend.curvature)});
#pragma unroll(Own::UNROLL_UNITS)
            for (int u = 0; u < Own::UNITS; u++) backward(c, tile.at(c, u, k), in[u].out, delta, d_in[u], c.part() == 0);
        }
    }
};

template <int L> struct HiddenLayer;
template <int L> struct Above { using Layer = HiddenLayer<L + 1>; };
template <> struct Above<HIDDEN - 1> { using Layer = OutputLayer; };

// What the first layer and the later hidden layers share: from a thread's partial sums to its units' deltas.
template <int L>
struct ReluLayer {
    using Own = Tile<L>;
    Own tile;
    typename Above<L>::Layer above;

    template <bool LOADING>
    __device__ __forceinline__ void exchange(Context& c, float* mean, float* var) {
        tile.template exchange<LOADING>(c, mean, var);
        above.template exchange<LOADING>(c, mean, var);
    }

    // Leaves the whole sums in `sums`.
    __device__ __forceinline__ void find_deltas(Context& c, Moments* sums, Moments* deltas) {
        Rectified units[Own::UNITS];
#pragma unroll(Own::UNROLL_UNITS)
        for (int u = 0; u < Own::UNITS; u++) {
            sums[u] = sum_lanes<1, SPLIT>(sums[u]);
            units[u] = rectify(Own::scaled(sums[u]));
            deltas[u] = {};
        }
        above.absorb(c, units, deltas);
#pragma unroll(Own::UNROLL_UNITS)
        for (int u = 0; u < Own::UNITS; u++) deltas[u] = Own::scaled(rectify_backward(units[u], deltas[u]));
    }
};

template <int L>
struct HiddenLayer : ReluLayer<L> {
    using Own = Tile<L>;
    static constexpr int FEEDERS = UNITS_EACH[L - 1], SLOTS = INPUT_SLOTS[L], START = INPUTS_AT[L], WARP_GROUPS = 32 / SPLIT;

    __device__ __forceinline__ void absorb(Context& c, const Rectified* in, Moments* d_in) {
        Moments *inputs = (Moments*)(c.scratch + START), *warp_sums = inputs + SLOTS;
#pragma unroll(Tile<L - 1>::UNROLL_UNITS)
        for (int u = 0; u < FEEDERS; u++)
            if (c.part() == 0) inputs[c.unit(u)] = in[u].out;
        meet<ALL_WORKERS, WORKERS>();

        Moments sums[Own::UNITS], deltas[Own::UNITS];
#pragma unroll(Own::UNROLL_UNITS)
        for (int u = 0; u < Own::UNITS; u++) {
            Moments halves[2] = {};  // two chains of additions, to hide their latency
#pragma unroll(Own::UNROLL)
            for (int k = 0; k < Own::COLUMNS; k++) {
                const Moments next = product(this->tile.at(c, u, k), inputs[Own::column(c, k)], halves[0]);
                halves[0] = halves[1], halves[1] = next;
            }
            sums[u] = halves[0], sums[u] += halves[1];
        }
        this->find_deltas(c, sums, deltas);

#pragma unroll(Own::HOME == REGISTERS ? Own::COLUMNS : 1)
        for (int first = 0; first < Own::COLUMNS; first += WARP_GROUPS) {
            const Moments sum = backward_columns<WARP_GROUPS>(c, first, inputs, deltas);
            const int k = first + threadIdx.x % 32 / SPLIT;
            if (k < Own::COLUMNS) warp_sums[threadIdx.x / 32 * SLOTS + Own::column(c, k)] = sum;
        }
        meet<ALL_WORKERS, WORKERS>();
#pragma unroll(Tile<L - 1>::UNROLL_UNITS)
        for (int u = 0; u < FEEDERS; u++)
#pragma unroll
            for (int warp = 0; warp < WARPS; warp++) d_in[u] += warp_sums[warp * SLOTS + c.unit(u)];
    }

    // Update COUNT columns, and give each of COUNT groups the sum, over those groups, of one column's delta.
    // Halving the columns at each exchange takes one shuffle a column instead of one for every level of the tree.
    template <int COUNT>
    __device__ __forceinline__ Moments backward_columns(Context& c, int first, const Moments* inputs, const Moments* deltas) {
        Moments sum = {};
        if (first >= Own::COLUMNS) return sum;
        if constexpr (COUNT == 1) {
#pragma unroll(Own::UNROLL_UNITS)
            for (int u = 0; u < Own::UNITS; u++) backward(c, this->tile.at(c, u, first), inputs[Own::column(c, first)], deltas[u], sum);
        } else {
            const Moments low = backward_columns<COUNT / 2>(c, first, inputs, deltas);
            const Moments high = backward_columns<COUNT / 2>(c, first + COUNT / 2, inputs, deltas);
            const bool upper = threadIdx.x & COUNT / 2 * SPLIT;
            sum = upper ? high : low;
            sum += from_lane(upper ? low : high, COUNT / 2 * SPLIT);
        }
        return sum;
    }
};

// Its inputs are certain, so it needs no delta recursion and its update is cheaper.
struct FirstLayer : ReluLayer<0> {
    template <class Action>
    __device__ __forceinline__ void for_inputs(Context& c, int u, Action action) {
#pragma unroll(Own::UNROLL)
        for (int k = 0; k < Own::COLUMNS; k += 4) {
            const float4 x = *(const float4*)(c.row + Own::column(c, k));
            action(tile.at(c, u, k), x.x, k), action(tile.at(c, u, k + 1), x.y, k + 1);
            action(tile.at(c, u, k + 2), x.z, k + 2), action(tile.at(c, u, k + 3), x.w, k + 3);
        }
    }

    __device__ __forceinline__ void absorb(Context& c) {
        Moments sums[Own::UNITS], deltas[Own::UNITS];
        float steps[KEEP_STEPS ? Own::UNITS * Own::COLUMNS : 1];  // variance times input, if there are registers to spare
#pragma unroll(Own::UNROLL_UNITS)
        for (int u = 0; u < Own::UNITS; u++) {
            sums[u] = {};
            for_inputs(c, u, [&](Moments weight, float x, int k) {
                const float step = steps[KEEP_STEPS ? u * Own::COLUMNS + k : 0] = weight.var * x;
                sums[u] += {weight.mean * x, step * x};
            });
        }
        find_deltas(c, sums, deltas);
#pragma unroll(Own::UNROLL_UNITS)
        for (int u = 0; u < Own::UNITS; u++) {
            const float slope = deltas[u].mean, curvature = c.square(slope) - 2 * deltas[u].var;
            if (curvature * sums[u].var < 0.99f)  // none of the unit's variances can turn negative
                for_inputs(c, u, [&](Moments& weight, float x, int k) {
                    const float step = KEEP_STEPS ? steps[u * Own::COLUMNS + k] : weight.var * x;
                    weight += {step * slope, -step * curvature * step};
                });
            else
                for_inputs(c, u, [&](Moments& weight, float x, int) {
                    c.update(weight, weight.var * x * slope, weight.var * x * curvature * (weight.var * x));
                });
        }
    }
};
