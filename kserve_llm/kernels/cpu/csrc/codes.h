// The codes of a quantized checkpoint, which are multiplied as they are. A run is 32 inputs of a strip's 16 columns.
//
// A kind of code says how a run is read and multiplied:
//   Input, Weights, Sum         the types of an input, of a vector of unpacked codes, and of a vector of sums
//   depth, group, rows          as for a format in tile.h. Each group has scales of its own
//   weights(run, step, vector)  one step's codes
// Each instruction set supplies `CodeProduct<Bits>`, which multiplies unsigned codes by signed bytes: its `Sum`,
// `rows`, `input_unit`, `dot`, and `total`, which turns a group's sum into `Ints`.
#pragma once

#include "tile.h"

constexpr Size RUN = 32;

// A run is [word][16 columns][4 bytes], and a column's words are those of `pack_codes` in kernels/groups.py.
template <int Bits, int Group>
struct IntegerCodes : CodeProduct<Bits> {
    using Input = int8_t;
    using Weights = Ints;
    static constexpr Size depth = 4, group = Group, run_bytes = RUN * STRIP * Bits / 8;
    static constexpr bool packed = Bits < 8;

    static INLINE Ints weights(const char* run, int step, int vector) {
        using Words = Vector<uint32_t>;
        const auto word = [&](int index) { return read<Words>(run + (index * STRIP + vector * LANES) * 4); };
        if constexpr (Bits == 8) return Ints(word(step));
        const Words low = word(step % 4) >> step / 4 * 4 & 0x0f0f0f0f;
        if constexpr (Bits == 5 || Bits == 6) {
            constexpr int width = Bits - 4;
            const Words high = word(4 + step % width);
            const int from = step / width * width;
            const Words moved = from < 4 ? high << (4 - from) : high >> (from - 4);
            return Ints(low | (moved & 0x10101010 * ((1 << width) - 1)));
        }
        return Ints(low);
    }

    static INLINE Ints input(const Input* from) { return splat(read<int32_t>(from)); }
};

// A run is [input][16 columns]. A code has the bits of a float16 that is 256 times smaller, which the unit undoes.
struct Fp8Codes : FloatFormat<float> {
    using Weights = Floats;
    static constexpr Size group = 16, rows = 4, run_bytes = RUN * STRIP;
    static constexpr bool packed = true;

    static float input_unit(const float*, Size) { return 256; }
    static INLINE Floats total(Floats sum) { return sum; }

    static INLINE Floats weights(const char* run, int step, int vector) {
        const auto codes = load_shorts(reinterpret_cast<const int8_t*>(run) + step * STRIP + vector * LANES);
        Half halves[LANES];
        write(halves, Vector<uint16_t>(codes) << 7 & 0xbfff);
        return load(halves);
    }
};

// In the order of `_KINDS` in cpu/groups.py.
template <class Run>
INLINE void with_codes(Size kind, Run run) {
    if (kind == 0) run(IntegerCodes<4, 32>());
    else if (kind == 1) run(IntegerCodes<4, 16>());
    else if (kind == 2) run(IntegerCodes<5, 32>());
    else if (kind == 3) run(IntegerCodes<6, 16>());
    else if (kind == 4) run(IntegerCodes<8, 32>());
    else if (kind == 5) run(IntegerCodes<8, 16>());
    else run(Fp8Codes());
}
