// The kernels for AVX-512 with BF16 and VNNI.
#include <immintrin.h>

constexpr int LANES = 16;
constexpr int REGISTER_SUMS = 24; // vectors of sums that fit in the registers beside their operands
constexpr int PANEL_STRIPS = 4;

#include "types.h"

INLINE Floats splat(float value) { return _mm512_set1_ps(value); }
INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Ints nearest(Floats a) { return Ints(_mm512_cvtps_epi32(a)); }
INLINE Floats load(const Half* from) { return _mm512_cvtph_ps(read<__m256i>(from)); }
INLINE void store(Half* to, Floats a) { write(to, _mm512_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT)); }

#include "vector.h"

// Inputs are rounded to bfloat16, and summed in float32.
struct BFloatFormat : FormatDefaults {
    using Stored = BFloat;
    using Input = BFloat;
    using Sum = Floats;
    static constexpr Size depth = 2, group = 256, rows = 6, strips = PANEL_STRIPS;

    static INLINE Floats weights(const Stored* strip, int) { return read<Floats>(strip); }

    static INLINE Floats dot(Floats sum, Floats weights, const Input* inputs) {
        return _mm512_dpbf16_ps(sum, __m512bh(weights), __m512bh(_mm512_set1_epi32(read<int32_t>(inputs))));
    }
};

// VNNI multiplies unsigned by signed bytes, so the weights are stored with 128 added.
struct Int8Format : FormatDefaults {
    using Stored = uint8_t;
    using Input = int8_t;
    using Sum = Ints;
    static constexpr Size depth = 4, group = 64, rows = 6, strips = PANEL_STRIPS, zero_point = 128;

    static float weight_unit(const float* column, Size count) { return int8_unit(column, count); }
    static float input_unit(const float* inputs, Size count) { return int8_unit(inputs, count); }

    static INLINE Ints weights(const Stored* strip, int) { return read<Ints>(strip); }

    static INLINE Ints dot(Ints sum, Ints weights, const Input* inputs) {
        return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(weights), _mm512_set1_epi32(read<int32_t>(inputs))));
    }
};

#include "tape.h"
