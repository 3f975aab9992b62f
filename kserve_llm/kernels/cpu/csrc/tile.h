// The one inner loop: a few rows times a few strips, summed in registers.
#pragma once

#include "vector.h"

// Weights that are widened to float32 as they are loaded.
template <class T, Size Strips = 1>
struct FloatFormat : FormatDefaults {
    using Stored = T;
    using Input = float;
    using Sum = Floats;
    static constexpr Size depth = 1, group = 128, rows = 6, strips = Strips;

    // Two vectors of bfloat16 are interleaved, so that a shift widens one and a mask the other.
    static constexpr bool interleaved = std::is_same_v<T, BFloat> && STRIP_VECTORS == 2;
    static constexpr Size place(Size column) { return interleaved ? column % LANES * 2 + column / LANES : column; }

    static INLINE Floats weights(const T* strip, int vector) {
        if constexpr (interleaved) {
            const auto pairs = read<Vector<uint32_t>>(strip);
            return Floats(vector ? pairs & 0xffff0000 : pairs << 16);
        } else {
            return load(strip + vector * LANES);
        }
    }

    static INLINE Floats dot(Floats sum, Floats weights, const float* input) { return fma(weights, splat(*input), sum); }
};

template <class Format, int Rows, int Strips>
struct Tile {
    using Sum = typename Format::Sum;
    using Stored = typename Format::Stored;
    static constexpr int vectors = Strips * STRIP_VECTORS;

    Sum sums[Rows][vectors] = {};

    // Each sum takes its steps in order, so its bits do not depend on the tile's shape.
    // `visit(step, vector, weights)` sees each vector of weights, to prefetch or to keep it.
    template <class Visit>
    INLINE void multiply(const typename Format::Input* inputs, Size row_stride, const Stored* const (&strips)[Strips],
                         Size step_stride, Size steps, Visit visit) {
        _Pragma("GCC unroll 2") for (Size step = 0; step < steps; ++step) {
            Sum weights[vectors];
            UNROLL for (int v = 0; v < vectors; ++v) {
                weights[v] = Format::weights(strips[v / STRIP_VECTORS] + step * step_stride, v % STRIP_VECTORS);
                visit(step, v, weights[v]);
            }
            UNROLL for (int row = 0; row < Rows; ++row)
                UNROLL for (int v = 0; v < vectors; ++v)
                    sums[row][v] = Format::dot(sums[row][v], weights[v], inputs + row * row_stride + step * Format::depth);
        }
    }

    // Calls `use(row, first column, sum)`.
    template <class Use>
    INLINE void each(Use use) {
        UNROLL for (int row = 0; row < Rows; ++row)
            UNROLL for (int v = 0; v < vectors; ++v) use(row, v * LANES, sums[row][v]);
    }
};

// Calls `run` with min(rows, Most) as a constant.
template <int Most, class Run>
INLINE void with_rows(Size rows, Run run) {
    if constexpr (Most > 1)
        if (rows < Most) return with_rows<Most - 1>(rows, run);
    run(std::integral_constant<int, Most>());
}
