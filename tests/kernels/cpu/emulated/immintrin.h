// The AVX-512 intrinsics that the kernels use, lane by lane as Intel's pseudocode defines them, for a processor that
// has only AVX2. The compiler splits all other vector arithmetic itself.
#pragma once

#include_next <immintrin.h>

#include <cmath>
#include <cstdint>

namespace emulated {

typedef int32_t Ints __attribute__((vector_size(64)));
typedef uint32_t Words __attribute__((vector_size(64)));
typedef int8_t SignedBytes __attribute__((vector_size(64)));
typedef uint8_t UnsignedBytes __attribute__((vector_size(64)));
typedef uint16_t Halves __attribute__((vector_size(32)));

template <class Vector, class Lane>
inline Vector each_lane(Lane lane) {
    Vector result = {};
    for (int i = 0; i < 16; ++i) result[i] = lane(i);
    return result;
}

inline __m512 set1_ps(float a) {
    return each_lane<__m512>([&](int) { return a; });
}
inline __m512i set1_epi32(int a) {
    return __m512i(each_lane<Ints>([&](int) { return a; }));
}
inline __m512 max_ps(__m512 a, __m512 b) {
    return each_lane<__m512>([&](int i) { return a[i] > b[i] ? a[i] : b[i]; });
}

inline __m512 fmadd_ps(__m512 a, __m512 b, __m512 c) {
    return each_lane<__m512>([&](int i) { return std::fma(a[i], b[i], c[i]); });
}

inline __m512i cvtps_epi32(__m512 a) {
    return __m512i(each_lane<Ints>([&](int i) { return _mm_cvtss_si32(_mm_set_ss(a[i])); }));
}

inline __m512i cvtepu16_epi32(__m256i a) {
    return __m512i(each_lane<Words>([&](int i) { return Halves(a)[i]; }));
}

inline __m512i cvtepi8_epi32(__m128i a) {
    return __m512i(each_lane<Ints>([&](int i) { return __v16qs(a)[i]; }));
}

inline __m512 cvtph_ps(__m256i a) {
    return each_lane<__m512>([&](int i) { return _cvtsh_ss(Halves(a)[i]); });
}

template <int Rounding>
inline __m256i cvtps_ph(__m512 a) {
    return __m256i(each_lane<Halves>([&](int i) { return _cvtss_sh(a[i], Rounding); }));
}

// Each pair's second values come first.
inline __m512 dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
    sum = fmadd_ps(__m512(Words(a) & 0xffff0000), __m512(Words(b) & 0xffff0000), sum);
    return fmadd_ps(__m512(Words(a) << 16), __m512(Words(b) << 16), sum);
}

inline __m512i dpbusd_epi32(__m512i sum, __m512i a, __m512i b) {
    return __m512i(each_lane<Words>([&](int i) {
        uint32_t total = Words(sum)[i];
        for (int k = 4 * i; k < 4 * i + 4; ++k) total += UnsignedBytes(a)[k] * SignedBytes(b)[k];
        return total;
    }));
}

}  // namespace emulated

#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(a, rounding) emulated::cvtps_ph<rounding>(a)
#define _mm512_cvtepi8_epi32 emulated::cvtepi8_epi32
#define _mm512_cvtepu16_epi32 emulated::cvtepu16_epi32
#define _mm512_cvtph_ps emulated::cvtph_ps
#define _mm512_cvtps_epi32 emulated::cvtps_epi32
#define _mm512_dpbf16_ps emulated::dpbf16_ps
#define _mm512_dpbusd_epi32 emulated::dpbusd_epi32
#define _mm512_fmadd_ps emulated::fmadd_ps
#define _mm512_max_ps emulated::max_ps
#define _mm512_set1_epi32 emulated::set1_epi32
#define _mm512_set1_ps emulated::set1_ps
