// The kernels for AVX-512 with BF16 and VNNI.
#include <immintrin.h>

constexpr int LANES = 16;
constexpr int REGISTER_SUMS = 24;  // vectors of sums that fit in the registers beside their operands
constexpr int PASS_STEPS = 64;     // steps whose weights stay in the first-level cache

#include "types.h"

INLINE Floats splat(float value) { return _mm512_set1_ps(value); }
INLINE Ints splat(int32_t value) { return Ints(_mm512_set1_epi32(value)); }
INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Ints nearest(Floats a) { return Ints(_mm512_cvtps_epi32(a)); }
INLINE Floats load(const BFloat* from) {
    return Floats(Vector<uint32_t>(_mm512_cvtepu16_epi32(read<__m256i>(from))) << 16);
}
INLINE Floats load(const Half* from) { return _mm512_cvtph_ps(read<__m256i>(from)); }
INLINE Floats load(const int8_t* from) {
    return __builtin_convertvector(Ints(_mm512_cvtepi8_epi32(read<__m128i>(from))), Floats);
}
INLINE void store(Half* to, Floats a) { write(to, _mm512_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT)); }

#include "int8.h"

// Inputs are rounded to bfloat16, and summed in float32.
struct BFloatFormat : LaneFormat<BFloat, BFloat, Floats> {
    static constexpr Size rows = 6, group = PASS_STEPS * depth;

    static INLINE Floats dot(Floats sum, Ints weights, Ints input) {
        return _mm512_dpbf16_ps(sum, __m512bh(weights), __m512bh(input));
    }
};

struct Int8Format : ByteFormat {
    static constexpr Size rows = 6;

    static float input_unit(const float* inputs, Size count) { return unit_for(largest(inputs, count)); }

    static INLINE Ints dot(Ints sum, Ints weights, Ints input) {
        return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(weights), __m512i(input)));
    }
};

template <int Bits>
struct CodeProduct {
    using Sum = Ints;
    static constexpr Size rows = 6;

    static float input_unit(const float* inputs, Size count) { return Int8Format::input_unit(inputs, count); }
    static INLINE Ints dot(Ints sum, Ints codes, Ints input) { return Int8Format::dot(sum, codes, input); }
    static INLINE Ints total(Ints sum) { return sum; }
};

#include "tape.h"
