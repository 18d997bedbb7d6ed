// Symmetric eigendecomposition by one-sided Jacobi, one thread block a matrix.
//
// The matrix is scaled and shifted to be positive definite. Rotating its columns until they are orthogonal then leaves
// the eigenvectors, each as long as its eigenvalue, and no second matrix has to collect the rotations.
//
// The columns stay in registers. A team of LANES threads holds two panels of WIDTH columns, rotates each column of one
// against each of the other, and passes one panel to its neighbour: an odd-even transposition order. So a column
// crosses shared memory once in 2 * WIDTH rotations, and the arithmetic sets the pace.
//
// Defined ahead of this file: real, EPSILON, SIZE (the largest n), WIDTH, LANES and MAX_SWEEPS.

constexpr int ROWS = SIZE / LANES, THREADS = SIZE / (2 * WIDTH) * LANES;

// One thread's share of a panel. Padding is zero, and so is never rotated.
struct __align__(16) Panel {
    real column[WIDTH][ROWS];
    real square[WIDTH];  // each column's squared length
};

// Where a block's matrix and its eigenvalues start in the flat arrays.
struct Problem {
    long long n, matrix, values;
};

__device__ __forceinline__ int row_of(int slot) { return slot * LANES + threadIdx.x % LANES; }
__device__ __forceinline__ int column_of(int side, int w) { return (threadIdx.x / LANES * 2 + side) * WIDTH + w; }
__device__ __forceinline__ real not_a_number() { return sqrt(real(-1)); }

#define UNROLLED(index, count) _Pragma("unroll") for (int index = 0; index < (count); index++)
#define EACH_COLUMN UNROLLED(side, 2) UNROLLED(w, WIDTH)

__device__ __forceinline__ real team_dot(const real (&x)[ROWS], const real (&y)[ROWS]) {
    real even = 0, odd = 0;
    UNROLLED(k, ROWS / 2) even += x[2 * k] * y[2 * k], odd += x[2 * k + 1] * y[2 * k + 1];
    real sum = even + odd;
#pragma unroll
    for (int flip = 1; flip < LANES; flip *= 2) sum += __shfl_xor_sync(~0u, sum, flip);
    return sum;
}

// Combine one value a thread in a fixed order, so that every run gives the same bits.
template <class Combine>
__device__ __forceinline__ real block_reduce(real value, Combine combine) {
    real* of_warp = (real*)dynamic_shared();
#pragma unroll
    for (int flip = 1; flip < 32; flip *= 2) value = combine(value, __shfl_xor_sync(~0u, value, flip));
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    value = of_warp[0];
    for (int warp = 1; warp < THREADS / 32; warp++) value = combine(value, of_warp[warp]);
    __syncthreads();
    return value;
}

__device__ __forceinline__ real block_sum(real value) {
    return block_reduce(value, [](real a, real b) { return a + b; });
}

// The panels hold B, where A = scale * (centre * I + radius * (B - I)) and B's eigenvalues lie in (0, 2).
struct Shift {
    real scale, centre, radius;
    __device__ real eigenvalue(real length) const { return scale * (centre + radius * (length - 1)); }
};

// An upper bound on the spectral norm, |A^2|^(1/2) by Frobenius. Rounding errors grow with the bound, and A's own
// Frobenius norm is up to n^(1/4) times larger.
__device__ __forceinline__ real spectral_bound(const Panel (&held)[2], int n) {
    Panel* all = (Panel*)dynamic_shared();
    UNROLLED(side, 2) all[side * THREADS + threadIdx.x] = held[side];
    __syncthreads();
    real sum = 0;
    for (int panel = 0; panel * WIDTH < n; panel++) {
        const Panel other = all[panel % 2 * THREADS + panel / 2 * LANES + threadIdx.x % LANES];
        EACH_COLUMN UNROLLED(v, WIDTH) {
            const real entry = team_dot(held[side].column[w], other.column[v]);
            sum += entry * entry;
        }
    }
    __syncthreads();
    return sqrt(sqrt(block_sum(sum) / LANES));
}

// Read the lower triangle. The radius is NaN if an entry is not finite.
__device__ __forceinline__ Shift load(Panel (&held)[2], const real* a, int n) {
    real largest = 0, trace = 0;
    EACH_COLUMN UNROLLED(k, ROWS) {
        const int row = row_of(k), column = column_of(side, w);
        const real entry = row < n && column < n ? a[max(row, column) * n + min(row, column)] : 0;
        held[side].column[w][k] = entry;
        largest = fmax(largest, fabs(entry));
    }
    largest = block_reduce(largest, [](real a, real b) { return fmax(a, b); });
    // A power of two scales without rounding, and this range keeps it and its inverse normal numbers.
    const int range = sizeof(real) == 4 ? 126 : 1022, exponent = max(-range, min(ilogb(largest), range));
    const real shrink = ldexp(real(1), -exponent);
    EACH_COLUMN UNROLLED(k, ROWS) {
        held[side].column[w][k] *= shrink;
        if (row_of(k) == column_of(side, w)) trace += held[side].column[w][k];
    }
    const real centre = block_sum(trace) / n;
    EACH_COLUMN UNROLLED(k, ROWS)
        if (row_of(k) == column_of(side, w) && row_of(k) < n) held[side].column[w][k] -= centre;

    // The floor covers a remainder so small that its fourth power underflowed.
    const real bound = spectral_bound(held, n);
    const real radius = isfinite(bound) ? fmax(real(1.125) * bound, EPSILON / 4) : not_a_number(), inverse = 1 / radius;
    EACH_COLUMN UNROLLED(k, ROWS) {
        const bool diagonal = row_of(k) == column_of(side, w) && row_of(k) < n;
        held[side].column[w][k] = held[side].column[w][k] * inverse + diagonal;
    }
    return {ldexp(real(1), exponent), centre, radius};
}

__device__ __forceinline__ void measure(Panel (&held)[2]) {
    EACH_COLUMN held[side].square[w] = team_dot(held[side].column[w], held[side].column[w]);
}

// Make two columns orthogonal, and say whether they were far from it. It has no branch, so that the rotations of a
// panel overlap, and no division, which would bring one.
__device__ __forceinline__ bool rotate(Panel& left, int i, Panel& right, int j) {
    real(&x)[ROWS] = left.column[i], (&y)[ROWS] = right.column[j];
    const real overlap = team_dot(x, y), gap = right.square[j] - left.square[i];
    const real rounding = EPSILON * EPSILON * left.square[i] * right.square[j];
    const bool turn = overlap * overlap > rounding / 4;

    const real inverse_norm = rsqrt(turn ? gap * gap + 4 * overlap * overlap : real(1));
    const real cosine_squared = real(0.5) + real(0.5) * fabs(gap) * inverse_norm, secant = rsqrt(cosine_squared);
    const real sine = turn ? (gap < 0 ? -overlap : overlap) * inverse_norm * secant : 0;
    const real root = rsqrt(1 + cosine_squared * secant), half_tangent = sine * root * root;
    // As corrections to x and y, so that a small angle adds a small error.
    UNROLLED(k, ROWS) {
        const real old_x = x[k], old_y = y[k];
        x[k] = old_x - sine * (old_y + half_tangent * old_x);
        y[k] = old_y + sine * (old_x - half_tangent * old_y);
    }
    left.square[i] -= sine * secant * overlap;
    right.square[j] += sine * secant * overlap;
    return overlap * overlap > 16 * rounding;
}

__device__ __forceinline__ bool rotate_across(Panel (&held)[2]) {
    bool far = false;
    UNROLLED(offset, WIDTH) UNROLLED(w, WIDTH) far |= rotate(held[0], w, held[1], (w + offset) % WIDTH);
    return far;
}

// False if the columns are not orthogonal after MAX_SWEEPS.
__device__ __forceinline__ bool orthogonalise(Panel (&held)[2], int n) {
    const int teams = (n + 2 * WIDTH - 1) / (2 * WIDTH), ring = teams * LANES, self = threadIdx.x;
    const int next = self < ring ? (self + LANES) % ring : self;
    const int previous = self < ring ? (self + ring - LANES) % ring : self;
    const bool last = self / LANES == teams - 1;
    // Two sets of mailboxes in turn: each one's barrier also ends the reading of the other.
    Panel *leftward = (Panel*)dynamic_shared(), *rightward = leftward + THREADS;

    for (int sweep = 0; sweep < MAX_SWEEPS; sweep++) {
        bool far = false;
        measure(held);
        EACH_COLUMN UNROLLED(v, w) far |= rotate(held[side], v, held[side], w);
        for (int step = 0; step < teams; step++) {
            far |= rotate_across(held);
            leftward[self] = held[1];
            __syncthreads();
            held[1] = leftward[next];

            far |= rotate_across(held);
            if (last) {  // it holds the two ends of the line, which do not trade places
                const Panel end = held[0];
                held[0] = held[1], held[1] = end;
            }
            rightward[self] = held[0];
            __syncthreads();
            held[0] = rightward[previous];
        }
        if (!__syncthreads_or(far)) return true;
    }
    return false;
}

// One thread's share of the result. Padding has a negative rank.
struct Eigenpairs {
    Panel vectors[2];       // of unit length
    real values[2][WIDTH];  // NaN on failure
    int ranks[2][WIDTH];    // places in ascending order
};

__device__ __forceinline__ Eigenpairs decompose(const real* a, int n) {
    Eigenpairs result;
    auto& [held, values, ranks] = result;
    const Shift shift = load(held, a, n);
    const bool solved = isfinite(shift.radius) && orthogonalise(held, n);
    measure(held);

    real* squares = (real*)dynamic_shared();
    if (threadIdx.x % LANES == 0) EACH_COLUMN squares[column_of(side, w)] = held[side].square[w];
    __syncthreads();
    EACH_COLUMN {
        const real square = held[side].square[w], length = sqrt(square), inverse = 1 / length;
        int below = 0;
        for (int other = threadIdx.x % LANES; other < SIZE; other += LANES)
            below += squares[other] < square || (squares[other] == square && other < column_of(side, w));
#pragma unroll
        for (int flip = 1; flip < LANES; flip *= 2) below += __shfl_xor_sync(~0u, below, flip);
        ranks[side][w] = (solved ? below : column_of(side, w)) - (SIZE - n);
        values[side][w] = solved ? shift.eigenvalue(length) : not_a_number();
        UNROLLED(k, ROWS) held[side].column[w][k] *= solved ? inverse : not_a_number();
    }
    __syncthreads();
    return result;
}

// `problems` has a row for each block, or is null if every matrix has size n.
__device__ __forceinline__ Problem locate(const Problem* problems, long long n) {
    return problems ? problems[blockIdx.x] : Problem{n, blockIdx.x * n * n, blockIdx.x * n};
}

// The eigenvectors are written as rows.
extern "C" __global__ void __launch_bounds__(THREADS)
eigh(const real* a, const Problem* problems, long long common_n, real* eigenvalues, real* eigenvectors) {
    const Problem problem = locate(problems, common_n);
    const int n = problem.n;
    const auto [held, values, ranks] = decompose(a + problem.matrix, n);
    EACH_COLUMN {
        const int rank = ranks[side][w];
        if (rank >= 0 && threadIdx.x % LANES == 0) eigenvalues[problem.values + rank] = values[side][w];
        UNROLLED(k, ROWS)
            if (rank >= 0 && row_of(k) < n)
                eigenvectors[problem.matrix + rank * n + row_of(k)] = held[side].column[w][k];
    }
}

// Q diag(clip(scale / r)) Q^T, as S^T S with scaled eigenvectors in the rows of S, which makes it exactly symmetric.
// `scales` has an entry for each block, or is null if they all share one.
extern "C" __global__ void __launch_bounds__(THREADS)
inv_threshold(const real* a, const Problem* problems, long long common_n, const double* scales, double common_scale,
              double lower, double upper, real* out) {
    const Problem problem = locate(problems, common_n);
    const int n = problem.n;
    const auto [held, values, ranks] = decompose(a + problem.matrix, n);

    const double scale = scales ? scales[blockIdx.x] : common_scale;
    real* roots = (real*)dynamic_shared();
    EACH_COLUMN {
        const real root = sqrt(values[side][w] > 0 ? fmin(fmax(scale / values[side][w], lower), upper) : upper);
        UNROLLED(k, ROWS)
            if (ranks[side][w] >= 0) roots[ranks[side][w] * SIZE + row_of(k)] = root * held[side].column[w][k];
    }
    __syncthreads();
    for (int row = threadIdx.x / LANES; row < n; row += THREADS / LANES) {
        real sums[ROWS] = {};
        for (int vector = 0; vector < n; vector++)
            UNROLLED(k, ROWS) sums[k] += roots[vector * SIZE + row] * roots[vector * SIZE + row_of(k)];
        UNROLLED(k, ROWS) if (row_of(k) < n) out[problem.matrix + row * n + row_of(k)] = sums[k];
    }
}
