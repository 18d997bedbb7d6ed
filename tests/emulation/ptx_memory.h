// The memory of one thread block, which refuses an access that is out of bounds, misaligned or in a race.
//
// Two accesses race if one writes and no barrier lies between them, whichever order they happened to run in. Each warp
// counts the barriers that it has passed, in epochs, and learns the others' epochs when it meets them at one.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <sstream>
#include <stdexcept>
#include <unordered_map>
#include <vector>

using u32 = uint32_t;
using u64 = uint64_t;
constexpr int LANES = 32;
constexpr u64 SHARED_START = 1 << 16;

template <class... Parts> [[noreturn]] void fail(Parts... parts) {
    std::ostringstream text;
    (text << ... << parts);
    throw std::runtime_error(text.str());
}

struct Span { u64 start, stop; };
enum Access { READ, WRITE, START_COPY, FINISH_COPY, ATOMIC };

class Memory {
  public:
    Memory(int warps, int shared_bytes, int local_bytes, std::vector<Span> tensors)
        : warps(warps), local_bytes(local_bytes), tensors(tensors), shared(shared_bytes),
          local(warps * LANES * local_bytes), epochs(warps, std::vector<u32>(warps)) {}

    // Nothing is left of the block before, and fresh memory reads as NaN.
    void start_block() {
        std::fill(shared.begin(), shared.end(), -1);
        std::fill(local.begin(), local.end(), -1);
        global_words.clear();
        writes.resize(shared.size() / 4);
        reads.resize(writes.size() * warps);
        meet(~0u);
    }

    // `members` has a bit for each warp that takes part in the barrier.
    void meet(u32 members) {
        for (int warp = 0; warp < warps; warp++) epochs[warp][warp] += members >> warp & 1;
        for (int other = 0; other < warps; other++) {
            u32 latest = 0;
            for (int warp = 0; warp < warps; warp++)
                if (members >> warp & 1) latest = std::max(latest, epochs[warp][other]);
            for (int warp = 0; warp < warps; warp++)
                if (members >> warp & 1) epochs[warp][other] = latest;
        }
    }

    u64 local_start(int thread) { return u64(local.data()) + thread * local_bytes; }

    char* in_shared(int thread, u32 address, int bytes, Access access) {
        const int64_t at = address - SHARED_START;
        if (at < 0 || at + bytes > int64_t(shared.size())) fail("shared memory out of bounds: byte ", at, " of ", shared.size());
        if (at % bytes) fail("misaligned access of ", bytes, " bytes");
        for (int byte = 0; byte < bytes; byte += 4) note(thread, (at + byte) / 4, access);
        return &shared[at];
    }

    char* anywhere(int thread, u64 address, int bytes, Access access) {
        if (address >= SHARED_START && address < 16 * SHARED_START) return in_shared(thread, address, bytes, access);
        if (address % bytes) fail("misaligned access of ", bytes, " bytes");
        const auto holds = [&](Span span) { return span.start <= address && address + bytes <= span.stop; };
        if (holds({local_start(thread), local_start(thread + 1)})) return (char*)address;
        if (std::none_of(tensors.begin(), tensors.end(), holds)) fail("global or local memory out of bounds");
        for (int byte = 0; byte < bytes && access != ATOMIC; byte += 4) note(thread, global_word(address + byte), access);
        return (char*)address;
    }

  private:
    struct Write { u32 epoch = 0; int thread = 0; bool on_its_way = false; };
    struct Reads { u32 epoch = 0, lanes = 0; };  // one warp's latest

    const int warps, local_bytes;
    const std::vector<Span> tensors;
    std::vector<char> shared, local;
    std::vector<std::vector<u32>> epochs;  // [warp][other]: `warp` follows all that `other` did before this epoch
    std::unordered_map<u64, size_t> global_words;
    std::vector<Write> writes;
    std::vector<Reads> reads;

    size_t global_word(u64 address) {
        const auto [entry, is_new] = global_words.try_emplace(address / 4, writes.size());
        if (is_new) {
            writes.emplace_back();
            reads.resize(reads.size() + warps);
        }
        return entry->second;
    }

    void note(int thread, size_t word, Access access) {
        const int warp = thread / LANES;
        const u32 lane = 1u << thread % LANES;
        const std::vector<u32>& known = epochs[warp];
        Write& write = writes[word];
        if (write.on_its_way && access != FINISH_COPY) fail("use of an asynchronous copy that nothing has waited for");
        if (write.thread != thread && write.epoch >= known[write.thread / LANES])
            fail("race: thread ", thread, " uses what thread ", write.thread, " wrote, with no barrier between");
        Reads* readers = &reads[word * warps];
        if (access == READ) {
            readers[warp] = {known[warp], readers[warp].epoch == known[warp] ? readers[warp].lanes | lane : lane};
            return;
        }
        for (int other = 0; other < warps; other++)
            if (readers[other].epoch >= known[other] && (other != warp || readers[other].lanes != lane))
                fail("race: thread ", thread, " overwrites what warp ", other, " read, with no barrier between");
        write = {known[warp], thread, access == START_COPY};
    }
};
