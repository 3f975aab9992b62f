// Scalars and vectors. Each instruction set's file defines LANES first.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 24")

using Size = int64_t;
enum class BFloat : uint16_t {};
enum class Half : uint16_t {};

template <class T, int N>
struct VectorOf {
    typedef T Type __attribute__((vector_size(sizeof(T) * N)));
};
template <class T>
using Vector = typename VectorOf<T, LANES>::Type;
using Floats = Vector<float>;
using Ints = Vector<int32_t>;

// The second operand of every product is stored in strips of 16 columns. A page of the cache holds one strip of keys.
constexpr Size STRIP = 16;
constexpr int STRIP_VECTORS = STRIP / LANES;
constexpr Size CACHE_LINE = 64;

constexpr Size divide_up(Size a, Size b) { return (a + b - 1) / b; }
constexpr Size round_up(Size a, Size b) { return divide_up(a, b) * b; }

template <class T>
INLINE T read(const void* from) {
    T value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

template <class T>
INLINE void write(void* to, T value) {
    std::memcpy(to, &value, sizeof value);
}
