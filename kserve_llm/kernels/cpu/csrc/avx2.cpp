// The kernels for AVX2 with FMA and F16C.
#include <immintrin.h>

constexpr int LANES = 8;
constexpr int REGISTER_SUMS = 12;  // vectors of sums that fit in the registers beside their operands
constexpr int PASS_STEPS = 128;    // steps whose weights stay in the first-level cache

#include "types.h"

INLINE Floats splat(float value) { return _mm256_set1_ps(value); }
INLINE Ints splat(int32_t value) { return Ints(_mm256_set1_epi32(value)); }
INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Ints nearest(Floats a) { return Ints(_mm256_cvtps_epi32(a)); }
INLINE Floats load(const BFloat* from) {
    return Floats(_mm256_slli_epi32(_mm256_cvtepu16_epi32(read<__m128i>(from)), 16));
}
INLINE Floats load(const Half* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
INLINE Floats load(const int8_t* from) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<int64_t>(from))));
}
INLINE void store(Half* to, Floats a) { write(to, _mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT)); }

// Each pair's second bfloat16, widened. The compiler would spend two more registers on this, and spill sums.
INLINE Floats high_halves(const BFloat* pairs) {
    static const Ints mask = Ints{} - 0x10000;
    Floats widened;
    asm("vmovdqu %1, %0; vpand %2, %0, %0"
        : "=&x"(widened)
        : "m"(*reinterpret_cast<const __m256i_u*>(pairs)), "m"(mask));
    return widened;
}

#include "int8.h"

// AVX2 cannot multiply bfloat16, but it multiplies 16-bit integers about 1.5 times as fast as float32. So each
// column of weights is stored as multiples of a power of two, which keeps all but its smallest values exactly, and
// each group of inputs is scaled to 16 bits. Together they lose less than rounding the inputs to bfloat16 would.
// A sum is at most the product of the two groups' norms, which the units keep within 32 bits.
struct BFloatFormat : LaneFormat<int16_t, int16_t, Ints> {
    static constexpr Size rows = 4, group = 256;

    static float weight_unit(const float* column, Size count) {
        float norm = 1e-17f;
        for (Size start = 0; start < count; start += group)
            norm = std::max(std::sqrt(sum_of_squares(column + start, std::min(group, count - start))), norm);
        return std::exp2(std::ceil(std::log2(norm / 32750)));
    }

    static float input_unit(const float* inputs, Size count) {
        return std::max(std::sqrt(sum_of_squares(inputs, count)) / 65500, largest(inputs, count) / 32766 + 1e-22f);
    }

    static INLINE Ints dot(Ints sum, Ints weights, Ints input) {
        return sum + Ints(_mm256_madd_epi16(__m256i(weights), __m256i(input)));
    }
};

// Neighbouring products are added in 16 bits, which cannot saturate while each pair of inputs adds up to at most 128.
struct Int8Format : ByteFormat {
    static constexpr Size rows = 4;

    static float input_unit(const float* inputs, Size count) {
        Floats most = {};
        for (Size i = 0; i < count; i += LANES) {
            const Floats values = load(inputs + i);
            most = max(most, max(magnitude(values), magnitude(values + swap_lanes(values, 1))));
        }
        return unit_for(max_lanes(most));
    }

    static INLINE Ints dot(Ints sum, Ints weights, Ints input) {
        const __m256i pairs = _mm256_maddubs_epi16(__m256i(weights), __m256i(input));
        return sum + Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
    }
};

// Codes of fewer than 8 bits leave room to add up a whole group in 16 bits, which halves the multiplications. With 5
// and 6 bits, that takes int8's bound on each pair of inputs.
template <int Bits>
struct CodeProduct {
    using Sum = Ints;
    static constexpr Size rows = 4;

    static float input_unit(const float* inputs, Size count) {
        return Bits == 4 ? ByteFormat::unit_for(largest(inputs, count)) : Int8Format::input_unit(inputs, count);
    }

    static INLINE Ints dot(Ints sum, Ints codes, Ints input) {
        if constexpr (Bits == 8) sum = Int8Format::dot(sum, codes, input);
        else sum = Ints(_mm256_add_epi16(__m256i(sum), _mm256_maddubs_epi16(__m256i(codes), __m256i(input))));
        asm("" : "+x"(sum));  // or the compiler puts off the additions, and spills the products
        return sum;
    }

    static INLINE Ints total(Ints sum) {
        return Bits == 8 ? sum : Ints(_mm256_madd_epi16(__m256i(sum), _mm256_set1_epi16(1)));
    }
};

#include "tape.h"
