// PTX's instructions that only compute: from an opcode to a function of the registers of a warp's lanes.
#include <cmath>
#include <functional>
#include <map>
#include <string>

struct Register { u64 lanes[LANES]; };
using Compute = std::function<void(Register& result, const Register* const* sources)>;

struct Type {
    char kind;  // s, u, b, f, or p for a predicate
    int bits;

    explicit Type(const std::string& name) : kind(name[0]), bits(name == "pred" ? 1 : std::atoi(&name[1])) {}
    // A register's higher bits are undefined, so each use of an integer extends it.
    u64 extend(u64 x) const { return kind == 's' ? int64_t(x << (64 - bits)) >> (64 - bits) : x << (64 - bits) >> (64 - bits); }
};

struct Opcode {
    std::vector<std::string> parts;

    explicit Opcode(const std::string& text) {
        std::istringstream words(text);
        for (std::string part; std::getline(words, part, '.');) parts.push_back(part);
    }
    bool has(const char* part) const { return std::count(parts.begin(), parts.end(), part); }
    Type type(int from_end = 1) const { return Type(parts[parts.size() - from_end]); }
};

// Every lane is computed, which the compiler vectorises, and the caller keeps those that are active.
template <class F> Compute by_lane(F f) {
    return [f](Register& __restrict result, const Register* const* in) {
        const u64 *a = in[0]->lanes, *b = in[1]->lanes, *c = in[2]->lanes, *d = in[3]->lanes;
        for (int lane = 0; lane < LANES; lane++) result.lanes[lane] = f(a[lane], b[lane], c[lane], d[lane]);
    };
}
#define BITS(expression) by_lane([=](u64 a, u64 b, u64 c, u64 d) -> u64 { return expression; })

// CuPy compiles with -ftz=true, so float32 has no subnormal numbers.
inline u32 flushed(u32 bits) { return bits & 0x7F800000 ? bits : bits & 0x80000000; }
template <class Real> Real from_bits(u64 bits) {
    if constexpr (sizeof(Real) == 4) return __builtin_bit_cast(float, flushed(bits));
    else return __builtin_bit_cast(double, bits);
}
inline u64 to_bits(float x) { return flushed(__builtin_bit_cast(u32, x)); }
inline u64 to_bits(double x) { return __builtin_bit_cast(u64, x); }

// The fast instructions are off by up to a unit or two in the last place, though always alike for the same input.
inline double roughly(double exact, double relative_error) {
    const u64 bits = to_bits(exact);
    const bool is_power_of_two = !(bits << 12);
    return is_power_of_two ? exact : exact * (1 + relative_error * (int64_t((bits << 12) * 0x9E3779B97F4A7C15) * 0x1p-63));
}

// A comparison's name, as the outcomes that satisfy it.
enum Outcome { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };
inline int outcomes(const std::string& name) {
    static const std::map<std::string, int> ordered = {
        {"lt", LESS}, {"le", LESS | EQUAL}, {"eq", EQUAL}, {"ne", LESS | GREATER}, {"ge", EQUAL | GREATER}, {"gt", GREATER}};
    if (name == "nan") return UNORDERED;
    if (name == "num") return LESS | EQUAL | GREATER;
    return ordered.at(name.substr(0, 2)) | (name.size() > 2 ? UNORDERED : 0);
}
template <class T> int compare(T x, T y) { return x < y ? LESS : x == y ? EQUAL : x > y ? GREATER : UNORDERED; }

template <class Real> Compute real_instruction(const Opcode& opcode) {
#define REAL(expression) by_lane([=](u64 a, u64 b, u64 c, u64) { \
    const Real x = from_bits<Real>(a), y = from_bits<Real>(b), z = from_bits<Real>(c); \
    return to_bits(Real(expression)); })
    const std::string& name = opcode.parts[0];
    const double error = opcode.has("approx") && sizeof(Real) == 4 ? 0x1p-24 : 0;  // and as much again in rounding
    if (opcode.has("rz") || opcode.has("rm") || opcode.has("rp") || opcode.has("sat")) return nullptr;
    if (name == "add") return REAL(x + y);
    if (name == "sub") return REAL(x - y);
    if (name == "mul") return REAL(x * y);
    if (name == "fma") return REAL(std::fma(x, y, z));
    if (name == "neg") return REAL(-x);
    if (name == "abs") return REAL(std::abs(x));
    if (name == "min") return REAL(x < y || y != y ? x : y);
    if (name == "max") return REAL(x > y || y != y ? x : y);
    if (name == "copysign") return REAL(std::copysign(y, x));
    if (name == "div") return error ? REAL(x * from_bits<Real>(to_bits(Real(roughly(1.0 / y, error))))) : REAL(x / y);
    if (name == "rcp") return REAL(roughly(1.0 / x, error));
    if (name == "sqrt") return REAL(roughly(std::sqrt(double(x)), error));
    if (name == "rsqrt") return REAL(roughly(1 / std::sqrt(double(x)), error));
    if (name == "ex2") return REAL(roughly(std::exp2(double(x)), 3 * error));
    if (name == "lg2") return REAL(roughly(std::log2(double(x)), 3 * error));
    if (name != "setp") return nullptr;
    const int wanted = outcomes(opcode.parts[1]);
    return BITS((compare(from_bits<Real>(a), from_bits<Real>(b)) & wanted) != 0);
}

inline u64 permute_bytes(u32 low, u32 high, u32 selectors) {
    u32 result = 0;
    for (int place = 0; place < 4; place++, selectors >>= 4) {
        const int8_t byte = (u64(high) << 32 | low) >> 8 * (selectors & 7);
        result |= u32(uint8_t(selectors & 8 ? byte >> 7 : byte)) << 8 * place;
    }
    return result;
}

inline u64 low_bits(u32 count) { return count < 64 ? (u64(1) << count) - 1 : ~u64(0); }

inline Compute integer_instruction(const Opcode& opcode) {
    const std::string& name = opcode.parts[0];
    const Type t = opcode.type();
    const auto exact = [t](u64 x) { return t.kind == 's' ? __int128(int64_t(t.extend(x))) : __int128(t.extend(x)); };
    const auto ordered = [t](u64 x) { return t.extend(x) ^ u64(t.kind == 's') << 63; };
    if (name == "add") return BITS(a + b);
    if (name == "sub") return BITS(a - b);
    if (name == "mul" && opcode.has("hi")) return BITS(exact(a) * exact(b) >> t.bits);
    if (name == "mul") return BITS(t.extend(a) * t.extend(b));
    if (name == "mad" && !opcode.has("hi")) return BITS(t.extend(a) * t.extend(b) + c);
    if (name == "div") return BITS(t.extend(b) ? exact(a) / exact(b) : -1);
    if (name == "rem") return BITS(t.extend(b) ? exact(a) % exact(b) : -1);
    if (name == "neg") return BITS(-a);
    if (name == "abs") return BITS(exact(a) < 0 ? -a : a);
    if (name == "min") return BITS(ordered(a) < ordered(b) ? a : b);
    if (name == "max") return BITS(ordered(a) > ordered(b) ? a : b);
    if (name == "and") return BITS(a & b);
    if (name == "or") return BITS(a | b);
    if (name == "xor") return BITS(a ^ b);
    if (name == "not") return BITS(~a);
    if (name == "shl") return BITS(u32(b) < 64 ? a << u32(b) : 0);
    if (name == "shr") return BITS(exact(a) >> std::min(u32(b), 64u));
    if (name == "clz") return BITS(t.extend(a) ? __builtin_clzll(t.extend(a)) - (64 - t.bits) : t.bits);
    if (name == "prmt") return BITS(permute_bytes(a, b, c));
    if (name == "bfi") return BITS((b & ~(low_bits(d) << (c & 63))) | (a & low_bits(d)) << (c & 63));
    if (name == "bfe" && t.kind == 'u') return BITS(t.extend(a) >> (b & 63) & low_bits(c));
    if (name != "setp") return nullptr;
    const int wanted = outcomes(opcode.parts[1]);
    return BITS((compare(ordered(a), ordered(b)) & wanted) != 0);
}

inline Compute conversion(const Opcode& opcode) {
    const Type to = opcode.type(2), from = opcode.type();
    if (to.kind != 'f' && from.kind != 'f') return BITS(to.extend(from.extend(a)));
    const bool truncates = opcode.has("rzi"), rounds = opcode.has("rni"), floors = opcode.has("rmi"), ceils = opcode.has("rpi");
    const bool saturates = opcode.has("sat");
    return by_lane([=](u64 a, u64, u64, u64) -> u64 {
        long double x = from.kind == 's' ? (long double)int64_t(from.extend(a)) : from.extend(a);
        if (from.kind == 'f') x = from.bits == 32 ? from_bits<float>(a) : from_bits<double>(a);
        x = truncates ? std::trunc(x) : rounds ? std::nearbyint(x) : floors ? std::floor(x) : ceils ? std::ceil(x) : x;
        if (saturates) x = std::fmin(std::fmax(x, 0), 1);
        if (to.kind == 'f') return to.bits == 32 ? to_bits(float(x)) : to_bits(double(x));
        const long double most = low_bits(to.bits - (to.kind == 's'));
        return x != x ? 0 : u64(__int128(std::clamp(x, to.kind == 's' ? -most - 1 : 0, most)));
    });
}

// Null for an instruction that is not known.
inline Compute arithmetic(const Opcode& opcode) {
    const std::string& name = opcode.parts[0];
    if (name == "mov" || name == "cvta") return BITS(a);  // the address spaces do not overlap here
    if (name == "selp") return BITS(c & 1 ? a : b);
    if (name == "cvt") return conversion(opcode);
    if (opcode.type().kind != 'f') return integer_instruction(opcode);
    if (opcode.type().bits == 64) return real_instruction<double>(opcode);
    return opcode.type().bits == 32 ? real_instruction<float>(opcode) : nullptr;
}
