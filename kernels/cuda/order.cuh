// One row of the table of visits, and its row order: a keyed permutation, computed one position at a time.
struct Visit {
    const float *x, *y, *weight;
    long long total, first, count, seed;

    __device__ static unsigned scramble(unsigned key) {
        key += 0x9E3779B9;
        key = (key ^ key >> 16) * 0x21F0AAAD;
        key = (key ^ key >> 15) * 0x735A2D97;
        return key ^ key >> 15;
    }

    __device__ long long row_at(unsigned position, unsigned turn) const {
        const int bits = max(64 - __clzll(count - 1), 6);
        for (bool walking = seed >= 0; walking; walking = position >= count) {
            unsigned key = unsigned(seed) ^ scramble(turn);
            for (int round = 0; round < 4; round++) {
                key = scramble(key);
                position = (position + key) * 0x2C1B3C6D & ((1u << bits) - 1);
                position ^= position >> bits / 2;
            }
        }
        return first + position >= total ? first + position - total : first + position;
    }
};
