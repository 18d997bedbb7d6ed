// Runs the program that ptx.py assembles. Blocks run in turn, and their warps in bursts, in a random order.
#include "ptx_memory.h"
#include "ptx_arithmetic.h"

#include <random>
#include <utility>

// As in ptx.py. Every operand is a register: constants and parameters have ones that are filled beforehand.
struct Assembled {
    const char* opcode;
    int guard, guard_is_negated, count, operands[6];
};
enum Special { THREAD_INDEX, BLOCK_INDEX, LOCAL_START };

enum Kind { ARITHMETIC, BRANCH, RETURN, LOAD, STORE, ATOMIC_ADD, COPY, WAIT_FOR_COPIES, SHUFFLE, WARP_BARRIER, BARRIER };

struct Instruction : Assembled {
    Kind kind = ARITHMETIC;
    Compute compute;
    Type type{"b32"};
    bool is_shared, is_butterfly, is_vote;

    Instruction(const Assembled& assembled) : Assembled(assembled) {
        static const std::pair<std::string, Kind> prefixes[] = {
            {"bra", BRANCH}, {"ret", RETURN}, {"ld.", LOAD}, {"st.", STORE}, {"cp.async.ca", COPY},
            {"cp.async.wait_all", WAIT_FOR_COPIES}, {"shfl.sync.bfly", SHUFFLE}, {"shfl.sync.idx", SHUFFLE},
            {"bar.warp.sync", WARP_BARRIER}, {"bar.sync", BARRIER}, {"bar.red.or", BARRIER}};
        const Opcode parsed(opcode);
        for (const auto& [prefix, its_kind] : prefixes)
            if (std::string(opcode).starts_with(prefix)) kind = its_kind;
        if (parsed.has("atom") && parsed.has("add") && parsed.has("u64")) kind = ATOMIC_ADD;
        if (kind == ARITHMETIC && !(compute = arithmetic(parsed))) fail("the emulator does not know ", opcode);
        if (kind == LOAD || kind == STORE) type = parsed.type();
        is_shared = parsed.has("shared");
        is_butterfly = parsed.has("bfly");
        is_vote = parsed.has("red");
    }
};

struct Warp {
    struct Path { int at; u32 lanes; bool waiting; };  // lanes that are at the same instruction
    struct Copy { int lane; u32 address, value; };
    int index;
    std::vector<Register> registers;
    std::vector<Path> paths;
    std::vector<Copy> copies;
    const Instruction* barrier = nullptr;
};

class Block {
  public:
    Block(std::vector<Instruction> program, const std::vector<u64>& start, int threads, Memory memory, int seed)
        : program(std::move(program)), warps(threads / LANES), memory(std::move(memory)), random(seed) {
        for (size_t index = 0; index < warps.size(); index++) {
            Warp& warp = warps[index];
            warp.index = index;
            for (u64 value : start) std::ranges::fill(warp.registers.emplace_back().lanes, value);
            for (int lane = 0; lane < LANES; lane++) {
                warp.registers[THREAD_INDEX].lanes[lane] = index * LANES + lane;
                warp.registers[LOCAL_START].lanes[lane] = this->memory.local_start(index * LANES + lane);
            }
        }
    }

    void run(int block) {
        memory.start_block();
        for (Warp& warp : warps) {
            std::ranges::fill(warp.registers[BLOCK_INDEX].lanes, block);
            warp.paths = {{0, ~0u, false}};
        }
        const auto can_run = [](const Warp& warp) { return !warp.paths.empty() && !warp.barrier; };
        while (std::ranges::any_of(warps, can_run)) {
            Warp& warp = warps[random() % warps.size()];
            for (int burst = random() % 256; burst >= 0 && can_run(warp); burst--) step(warp);
        }
        if (std::ranges::any_of(warps, &Warp::barrier)) fail("deadlock: a barrier lacks some warps");
    }

  private:
    const std::vector<Instruction> program;
    std::vector<Warp> warps;
    Memory memory;
    std::mt19937 random;

    // The path that is furthest behind goes first, so that lanes join again as soon as they can.
    static Warp::Path& next_path(std::vector<Warp::Path>& paths) {
        if (paths.size() > 1) {
            std::ranges::sort(paths, {}, &Warp::Path::at);
            for (size_t i = paths.size() - 1; i > 0; i--)
                if (paths[i].at == paths[i - 1].at) {
                    paths[i - 1] = {paths[i].at, paths[i].lanes | paths[i - 1].lanes, false};
                    paths.erase(paths.begin() + i);
                }
        }
        for (Warp::Path& path : paths)
            if (!path.waiting) return path;
        fail("deadlock: a barrier or a shuffle lacks some lanes of a warp");
    }

    void step(Warp& warp) {
        Warp::Path& path = next_path(warp.paths);
        const Instruction& instruction = program[path.at];
        u32 lanes = path.lanes;
        if (instruction.guard >= 0) {
            u32 guard = 0;
            for (int lane = 0; lane < LANES; lane++) guard |= (warp.registers[instruction.guard].lanes[lane] & 1) << lane;
            lanes &= instruction.guard_is_negated ? ~guard : guard;
        }
        if (instruction.kind >= SHUFFLE && lanes && lanes != ~0u) {  // our kernels always name the whole warp
            path.waiting = true;
            return;
        }
        path.at++;
        if (!lanes) return;
        if (instruction.kind == BRANCH || instruction.kind == RETURN) {
            path.lanes &= ~lanes;
            std::erase_if(warp.paths, [](Warp::Path& each) { return !each.lanes; });
            if (instruction.kind == BRANCH) warp.paths.push_back({int(value(warp, instruction, 0)), lanes, false});
        } else if (instruction.kind == ARITHMETIC || instruction.kind == SHUFFLE) {
            compute(warp, instruction, lanes);
        } else if (instruction.kind == WARP_BARRIER) {
            memory.meet(1u << warp.index);
        } else if (instruction.kind == BARRIER) {
            arrive(warp, instruction);
        } else {
            for (int lane = 0; lane < LANES; lane++)
                if (lanes >> lane & 1) transfer(warp, instruction, lane);
        }
    }

    static u64& value(Warp& warp, const Instruction& instruction, int operand, int lane = 0) {
        return warp.registers[instruction.operands[operand]].lanes[lane];
    }

    static void compute(Warp& warp, const Instruction& instruction, u32 lanes) {
        const Register* sources[4];
        for (int i = 0; i < 4; i++) sources[i] = &warp.registers[instruction.operands[i + 1]];
        Register result;
        if (instruction.kind == ARITHMETIC) instruction.compute(result, sources);
        else
            for (int lane = 0; lane < LANES; lane++)
                result.lanes[lane] = sources[0]->lanes[(sources[1]->lanes[lane] ^ instruction.is_butterfly * lane) % LANES];
        u64* target = warp.registers[instruction.operands[0]].lanes;
        for (u64 lane = 0; lane < LANES; lane++) target[lane] = u64(lanes) >> lane & 1 ? result.lanes[lane] : target[lane];
    }

    // An address is two operands, a base and an offset. A load's or a store's comes first.
    void transfer(Warp& warp, const Instruction& instruction, int lane) {
        const int thread = warp.index * LANES + lane;
        const auto operand = [&](int index) -> u64& { return value(warp, instruction, index, lane); };
        const auto address = [&](int first) { return operand(first) + operand(first + 1); };
        if (instruction.kind == ATOMIC_ADD) {
            u64& total = *(u64*)memory.anywhere(thread, address(1), 8, ATOMIC);
            operand(0) = std::exchange(total, total + operand(3));
        } else if (instruction.kind == COPY) {
            memory.in_shared(thread, address(0), 4, START_COPY);
            warp.copies.push_back({lane, u32(address(0)), *(u32*)memory.anywhere(thread, address(2), 4, READ)});
        } else if (instruction.kind == WAIT_FOR_COPIES) {
            std::erase_if(warp.copies, [&](Warp::Copy copy) {
                if (copy.lane == lane) *(u32*)memory.in_shared(thread, copy.address, 4, FINISH_COPY) = copy.value;
                return copy.lane == lane;
            });
        } else {
            const int size = instruction.type.bits / 8, bytes = size * (instruction.count - 2);
            const Access access = instruction.kind == LOAD ? READ : WRITE;
            char* at = instruction.is_shared ? memory.in_shared(thread, address(0), bytes, access)
                                             : memory.anywhere(thread, address(0), bytes, access);
            for (int index = 2; index < instruction.count; index++, at += size) {
                if (access == WRITE) std::memcpy(at, &operand(index), size);
                else operand(index) = instruction.type.extend(*(u64*)std::memcpy(&operand(index), at, size));
            }
        }
    }

    // `bar.sync number, threads`, where all threads is the default, or `bar.red.or result, number, vote`.
    void arrive(Warp& warp, const Instruction& instruction) {
        warp.barrier = &instruction;
        const auto number = [](Warp& each) { return u32(value(each, *each.barrier, each.barrier->is_vote)); };
        const bool counted = !instruction.is_vote && instruction.count == 2;
        const int expected = counted ? u32(value(warp, instruction, 1)) / LANES : warps.size();
        u32 members = 0;
        for (Warp& each : warps)
            if (each.barrier && number(each) == number(warp)) members |= 1u << each.index;
        if (__builtin_popcount(members) < expected) return;
        memory.meet(members);
        u64 any = 0;
        for (Warp& each : warps)
            for (int lane = 0; lane < LANES && instruction.is_vote; lane++) any |= value(each, *each.barrier, 2, lane);
        for (Warp& each : warps) {
            if (instruction.is_vote) std::ranges::fill(each.registers[each.barrier->operands[0]].lanes, any);
            if (members >> each.index & 1) each.barrier = nullptr;
        }
    }
};

// Returns what went wrong, or null.
extern "C" const char* launch(
    const Assembled* program, int instructions, const u64* start, int registers, const Span* tensors, int tensor_count,
    int blocks, int threads, int shared_bytes, int local_bytes, int seed) {
    thread_local std::string error;
    try {
        Memory memory(threads / LANES, shared_bytes, local_bytes, {tensors, tensors + tensor_count});
        Block block({program, program + instructions}, {start, start + registers}, threads, std::move(memory), seed);
        for (int index = 0; index < blocks; index++) block.run(index);
        return nullptr;
    } catch (const std::exception& failure) {
        error = failure.what();
        return error.c_str();
    }
}
