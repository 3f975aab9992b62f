// The kernels for AVX2 with FMA and F16C.
#include <immintrin.h>

constexpr int LANES = 8;
constexpr int REGISTER_SUMS = 12; // vectors of sums that fit in the registers beside their operands
constexpr int PANEL_STRIPS = 1;

#include "types.h"

INLINE Floats splat(float value) { return _mm256_set1_ps(value); }
INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Ints nearest(Floats a) { return Ints(_mm256_cvtps_epi32(a)); }
INLINE Floats load(const Half* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
INLINE void store(Half* to, Floats a) { write(to, _mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT)); }

#include "vector.h"

// AVX2 cannot multiply bfloat16, but it multiplies 16-bit integers about 1.5 times as fast as float32. So each
// column of weights is stored as multiples of a power of two, which keeps all but its smallest values exactly, and
// each group of inputs is scaled to 16 bits. Both errors are far below that of rounding the inputs to bfloat16.
// A sum is at most the product of the two groups' norms, which the limits below keep within 32 bits.
struct BFloatFormat : FormatDefaults {
    using Stored = int16_t;
    using Input = int16_t;
    using Sum = Ints;
    static constexpr Size depth = 2, group = 256, rows = 4, strips = PANEL_STRIPS;

    static float weight_unit(const float* column, Size count) {
        float norm = 1e-18f;
        for (Size start = 0; start < count; start += group)
            norm = std::max(std::sqrt(sum_of_squares(column + start, std::min(group, count - start))), norm);
        return std::exp2(std::ceil(std::log2(norm / 32750)));
    }

    static float input_unit(const float* inputs, Size count) {
        return std::max(std::sqrt(sum_of_squares(inputs, count)) / 65500, largest(inputs, count) / 32766 + 1e-22f);
    }

    static INLINE Ints weights(const Stored* strip, int vector) { return read<Ints>(strip + vector * LANES * depth); }

    static INLINE Ints dot(Ints sum, Ints weights, const Input* inputs) {
        sum += Ints(_mm256_madd_epi16(__m256i(weights), _mm256_set1_epi32(read<int32_t>(inputs))));
        asm("" : "+x"(sum)); // or the compiler regroups the additions, and runs out of registers
        return sum;
    }
};

// Products of bytes can saturate on AVX2, and are hardly quicker. So the weights are widened, and inputs keep 16 bits.
struct Int8Format : BFloatFormat {
    using Stored = int8_t;
    using Widened = BFloatFormat;

    static float weight_unit(const float* column, Size count) { return int8_unit(column, count); }

    static INLINE Ints weights(const Stored* strip, int vector) {
        return Ints(_mm256_cvtepi8_epi16(read<__m128i>(strip + vector * LANES * depth)));
    }
};

#include "tape.h"
