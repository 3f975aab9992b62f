// The kernels for NEON with I8MM and BF16, whose instructions multiply two rows by two columns. Each does the work of
// two dot products.
#include "common.h"

// A lane format with two lanes for each column in a step, so that a vector of weights is two columns.
template <class Lanes>
struct Paired : Lanes {
    static constexpr Size depth = 2 * Lanes::depth;
};

// Rows go in pairs, and a last odd row takes dot products. Its bits are the same either way: integer sums are exact,
// and the architecture defines BFMMLA as two steps of BFDOT.
template <class Lanes, int Rows, int Strips>
struct Tile<Paired<Lanes>, Rows, Strips> : Tile<Lanes, Rows, Strips> {
    using Base = Tile<Lanes, Rows, Strips>;
    using Base::sums, Base::vectors;
    static constexpr Size depth = Paired<Lanes>::depth;

    template <class LookAhead>
    INLINE void multiply(const typename Lanes::Input* inputs, Size row_stride,
                         const typename Lanes::Stored* const (&strips)[Strips], Size steps, LookAhead look_ahead) {
        transpose();
        for (Size step = 0; step < steps; ++step) {
            const auto input = [&](int row) { return inputs + row * row_stride + step * depth; };
            UNROLL
            for (int line = 0; line < 2 * Strips; ++line) look_ahead(step, line / 2);
            UNROLL
            for (int v = 0; v < vectors; ++v) {
                const auto* strip = strips[v / STRIP_VECTORS] + step * STRIP * depth;
                const Ints left = Lanes::weights(strip, v % STRIP_VECTORS * 2),
                           right = Lanes::weights(strip, v % STRIP_VECTORS * 2 + 1);
                UNROLL
                for (int row = 0; row + 1 < Rows; row += 2) {
                    const Ints pair = vcombine_s32(read<int32x2_t>(input(row)), read<int32x2_t>(input(row + 1)));
                    sums[row][v] = Lanes::square(sums[row][v], pair, left);
                    sums[row + 1][v] = Lanes::square(sums[row + 1][v], pair, right);
                }
                if constexpr (Rows % 2) {
                    auto& sum = sums[Rows - 1][v];
                    sum = Lanes::dot(sum, vuzp1q_s32(left, right), Lanes::input(input(Rows - 1)));
                    sum = Lanes::dot(sum, vuzp2q_s32(left, right), Lanes::input(input(Rows - 1) + Lanes::depth));
                }
            }
        }
        transpose();
    }

private:
    // Turns two rows of four sums into two squares of two by two, and back.
    INLINE void transpose() {
        using Sum = typename Lanes::Sum;
        UNROLL
        for (int i = 0; i < Rows / 2 * vectors; ++i) {
            Sum &upper = sums[i / vectors * 2][i % vectors], &lower = sums[i / vectors * 2 + 1][i % vectors];
            const auto a = int64x2_t(upper), b = int64x2_t(lower);
            upper = Sum(vzip1q_s64(a, b)), lower = Sum(vzip2q_s64(a, b));
        }
    }
};

// Inputs are rounded to bfloat16, and summed in float32.
struct BFloatLanes : LaneFormat<BFloat, BFloat, Floats> {
    static constexpr Size rows = 6, group = PASS_STEPS * 2 * depth;

    static INLINE Floats dot(Floats sum, Ints weights, Ints input) {
        return vbfdotq_f32(sum, vreinterpretq_bf16_s32(weights), vreinterpretq_bf16_s32(input));
    }

    static INLINE Floats square(Floats sums, Ints rows, Ints columns) {
        return vbfmmlaq_f32(sums, vreinterpretq_bf16_s32(rows), vreinterpretq_bf16_s32(columns));
    }
};

struct ByteLanes : SignedBytes {
    static INLINE Ints square(Ints sums, Ints rows, Ints columns) {
        return vmmlaq_s32(sums, int8x16_t(rows), int8x16_t(columns));
    }
};

using BFloatFormat = Paired<BFloatLanes>;
using Int8Format = Paired<ByteLanes>;

template <>
struct CodeProduct<8> : CodeProduct<4> {
    static INLINE Ints dot(Ints sum, Ints codes, Ints input) {
        asm("usdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sum) : "w"(codes), "w"(input[0]));
        return sum;
    }
};

#include "../tape.h"
