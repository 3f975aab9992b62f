// Arithmetic on vectors, over the few functions that each instruction set defines.
#pragma once

#include "types.h"

INLINE Floats to_floats(Floats a) { return a; }
INLINE Floats to_floats(Ints a) { return __builtin_convertvector(a, Floats); }

template <class T>
INLINE Floats load(const T* from) {
    return __builtin_convertvector(read<Vector<T>>(from), Floats);
}

template <class T>
INLINE Vector<int16_t> load_shorts(const T* from) {
    return __builtin_convertvector(read<Vector<T>>(from), Vector<int16_t>);
}

// Rounds to the nearest value of the type, and ties to even.
template <class T>
INLINE void store(T* to, Floats a) {
    if constexpr (std::is_same_v<T, BFloat>) {
        const auto bits = Vector<uint32_t>(a);
        const Vector<uint32_t> rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
        write(to, __builtin_convertvector(a == a ? rounded : 0x7fc0, Vector<uint16_t>));
    } else if constexpr (std::is_integral_v<T>) {
        write(to, __builtin_convertvector(nearest(a), Vector<T>));
    } else {
        write(to, a);
    }
}

// The first `count` values, and zeros after them.
template <class T>
INLINE Floats load(const T* from, Size count) {
    if (count >= LANES) return load(from);
    T padded[LANES] = {};
    std::memcpy(padded, from, count * sizeof(T));
    return load(padded);
}

template <class T>
INLINE void store(T* to, Floats a, Size count) {
    if (count >= LANES) return store(to, a);
    T padded[LANES];
    store(padded, a);
    std::memcpy(to, padded, count * sizeof(T));
}

template <class From, class To>
void convert(const From* from, To* to, Size count) {
    for (Size i = 0; i < count; i += LANES) store(to + i, load(from + i, count - i), count - i);
}

INLINE Ints lane_numbers() {
    Ints numbers = {};
    UNROLL
    for (int lane = 0; lane < LANES; ++lane) numbers[lane] = lane;
    return numbers;
}

INLINE Floats swap_lanes(Floats a, int distance) {
    Floats swapped = {};
    UNROLL
    for (int lane = 0; lane < LANES; ++lane) swapped[lane] = a[lane ^ distance];
    return swapped;
}

template <class Combine>
INLINE float reduce(Floats a, Combine combine) {
    UNROLL
    for (int distance = LANES / 2; distance; distance /= 2) a = combine(a, swap_lanes(a, distance));
    return a[0];
}

INLINE float sum_lanes(Floats a) {
    return reduce(a, [](Floats left, Floats right) { return left + right; });
}

INLINE float max_lanes(Floats a) {
    return reduce(a, [](Floats left, Floats right) { return max(left, right); });
}

inline float sum_of_squares(const float* values, Size count) {
    Floats sum = {};
    for (Size i = 0; i < count; i += LANES) {
        const Floats a = load(values + i, count - i);
        sum = fma(a, a, sum);
    }
    return sum_lanes(sum);
}

INLINE Floats magnitude(Floats a) { return Floats(Ints(a) & INT32_MAX); }

inline float largest(const float* values, Size count) {
    Floats most = {};
    for (Size i = 0; i < count; i += LANES) most = max(most, magnitude(load(values + i, count - i)));
    return max_lanes(most);
}

// Zero, or NaN if a value is not finite. Integers would lose that, so their unit carries it.
inline float taint(const float* values, Size count) { return 0 * sum_of_squares(values, count); }

constexpr float LOG2_E = 1.44269504f;

// 2 to the power of x, for x up to 127. Exactly 1 at 0, and exactly 0 from -127 down.
INLINE Floats power_of_two(Floats x) {
    constexpr float ROUNDER = 0x1.8p23f + 127;  // leaves the nearest integer, as an exponent, in a sum's low bits
    constexpr float TAYLOR[] = {1.33335581e-3f, 9.61812911e-3f, 5.55041087e-2f, 0.240226507f, 0.693147181f, 1};
    x = max(splat(-127.f), x);
    const Floats whole = x + ROUNDER, fraction = x - (whole - ROUNDER);
    Floats series = splat(1.54035304e-4f);
    UNROLL
    for (float term : TAYLOR) series = fma(series, fraction, splat(term));
    return series * Floats(Vector<uint32_t>(whole) << 23);
}

INLINE Floats exponential(Floats x) { return power_of_two(-max(splat(-127.f), x * -LOG2_E)); }
INLINE Floats sigmoid(Floats x) { return 1 / (1 + exponential(-x)); }
