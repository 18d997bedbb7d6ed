// How the threads of the exact sweep share a network, and where each keeps its weights.
// Every hidden layer has one more unit, which is always 1 and feeds the next layer's biases.

constexpr float PADDING_VAR = 1e-30f;  // so that padding never counts as a skipped update
constexpr int FEATURE_ROOM = SIZES[0], UNITS_OF_FIRST = SIZES[1];
enum Barrier { EVERYONE = 1, ALL_WORKERS };

// What a thread knows as it absorbs a row.
struct Context {
    float *shared, *global, *scratch;
    const float* staged;  // the row's inputs, targets and weight
    int parity;           // picks one of two mailboxes, so that a row needs only one barrier for its outputs
    int skipped;
    float inverse_repeats;
    int features;  // the rest of FEATURE_ROOM stays zero, and the bias input follows that
    float first_scale;

    __device__ float weight() const { return WEIGHTED ? staged[WEIGHT_AT] : 1; }
    // Deltas carry the row's repeats, so a square of them has one too many.
    __device__ float square(float delta) const { return WEIGHTED ? delta * inverse_repeats * delta : delta * delta; }
    __device__ float* noises() const { return scratch + NOISE_AT + parity * NOISES; }
    __device__ Moments* output_parts() const { return (Moments*)(scratch + OUTPUTS_AT) + parity * OUTPUTS * OUTPUT_PARTS; }
    __device__ Row row() const { return {staged + TARGETS_AT, noises(), output_parts()}; }

    // A branch around the store would make the next weight's load wait for it.
    __device__ void update(Moments& weight, float shift, float shrink, bool counts = true) {
        const Moments old = weight;
        const bool valid = old.var > shrink;
        weight = {valid ? old.mean + shift : old.mean, valid ? old.var - shrink : old.var};
        skipped += !valid && counts;
    }
};

// SPLIT neighbouring threads share a unit of layer L. Each has UNITS units, and COLUMNS of the weights of each.
// A thin output layer is held transposed: its units are those of the layer below, and its columns are the outputs.
template <int L>
struct Layout {
    static constexpr int INPUTS = SIZES[L] + 1, WIDTH = SIZES[L + 1];
    static constexpr int SPLIT = SPLITS[L], UNITS = UNITS_EACH[L], COLUMNS = COLUMNS_EACH[L];
    static constexpr bool TRANSPOSED = L == HIDDEN && THIN_OUTPUT;
    static constexpr int UNROLL_UNITS = HOMES[L] == REGISTERS || UNITS <= 4 ? UNITS : 1;
    static constexpr float SCALE = SCALES[L];

    __device__ static int part() { return threadIdx.x % SPLIT; }
    __device__ static int unit(int u) { return u * (WORKERS / SPLIT) + threadIdx.x / SPLIT; }
    // The first layer reads its inputs four at a time.
    __device__ static int input(int k) { return L ? k * SPLIT + part() : (k / 4 * SPLIT + part()) * 4 + k % 4; }
    __device__ static float scale(const Context& c) { return L ? SCALE : c.first_scale; }
    __device__ static Moments scaled(const Context& c, Moments sums) { return {sums.mean * scale(c), sums.var * (scale(c) * scale(c))}; }
};

// Those of a thread's columns of layer L that stay in one HOME. Only the first layer may have several homes.
template <int L, int HOME = HOMES[L]>
struct Tile {
    using Own = Layout<L>;
    static constexpr int FIRST = FIRST_COLUMNS[3 * L + HOME], COUNT = COLUMN_COUNTS[3 * L + HOME];
    static constexpr int START = WEIGHTS_AT[3 * L + HOME], FLAT = FLAT_AT[L];
    static constexpr int UNROLL = HOME == REGISTERS && COUNT ? COUNT : 8;
    Moments registers[HOME == REGISTERS && COUNT ? Own::UNITS * COUNT : 1];

    // With the thread's index in the pointer and the rest signed, the compiler can see that two weights do not alias.
    __device__ __forceinline__ Moments& at(Context& c, int u, int k) {
        if constexpr (HOME == REGISTERS) return registers[u * COUNT + k];
        Moments* own = (Moments*)((HOME == SHARED ? c.shared : c.global) + START) + threadIdx.x;
        return own[(long long)(u * COUNT + k) * WORKERS];
    }

    template <bool LOADING>
    __device__ __forceinline__ void exchange(Context& c, float* mean, float* var) {
#pragma unroll(HOME == REGISTERS ? Own::UNITS : 1)
        for (int u = 0; u < Own::UNITS; u++)
#pragma unroll(HOME == REGISTERS ? UNROLL : 4)
            for (int k = 0; k < COUNT; k++) {
                const int unit = Own::TRANSPOSED ? k : Own::unit(u);
                const int input = Own::TRANSPOSED ? Own::unit(u) : Own::input(FIRST + k);
                const int spare = FEATURE_ROOM - c.features;
                const bool is_bias = input == Own::INPUTS - 1;
                const int flat = FLAT + unit * Own::INPUTS + input - spare * (L ? UNITS_OF_FIRST : unit + is_bias);
                const bool real = unit < Own::WIDTH && (is_bias || input < (L ? Own::INPUTS : c.features));
                Moments& weight = at(c, u, k);
                if (LOADING) {
                    const bool makes_one = unit == Own::WIDTH && is_bias;
                    weight = real ? Moments{mean[flat], var[flat]} : Moments{makes_one ? 1 / Own::scale(c) : 0, PADDING_VAR};
                } else if (real && (!Own::TRANSPOSED || Own::part() == 0)) {
                    mean[flat] = weight.mean;
                    var[flat] = weight.var;
                }
            }
    }
};
