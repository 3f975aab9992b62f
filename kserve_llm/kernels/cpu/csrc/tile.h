// The one inner loop: a few rows times a few strips, summed in registers.
#pragma once

#include "vector.h"

// A format says how weights are stored and multiplied:
//   Stored, Input, Sum  the types of a weight, of an input, and of a vector of sums
//   depth               the inputs that one step multiplies into each column
//   group               the inputs that share a unit and one sum; the groups' totals are added up as floats
//   rows                the most rows in a tile
//   place(column)       where in its strip a column is stored
// Integer formats also have `weight_unit` and `input_unit`: what a stored 1 stands for.

// Weights that are widened to float32 as they are loaded.
template <class T>
struct FloatFormat {
    using Stored = T;
    using Input = float;
    using Sum = Floats;
    static constexpr Size depth = 1, group = PASS_STEPS, rows = 6;

    // Two vectors of bfloat16 are interleaved, so that a shift widens one and a mask the other.
    static constexpr bool interleaved = std::is_same_v<T, BFloat> && STRIP_VECTORS == 2;
    static constexpr Size place(Size column) { return interleaved ? column % LANES * 2 + column / LANES : column; }

    static INLINE Floats weights(const T* strip, int vector) {
        if constexpr (interleaved) return vector ? high_halves(strip) : Floats(read<Vector<uint32_t>>(strip) << 16);
        else return load(strip + vector * LANES);
    }

    static INLINE Floats input(const float* from) { return splat(*from); }
    static INLINE Floats dot(Floats sum, Floats weights, Floats input) { return fma(weights, input, sum); }
};

// The base of formats whose instructions multiply all the narrow values in a 32-bit lane, and add the products.
template <class StoredType, class InputType, class SumType>
struct LaneFormat {
    using Stored = StoredType;
    using Input = InputType;
    using Sum = SumType;
    static constexpr Size depth = 4 / sizeof(Stored);

    static constexpr Size place(Size column) { return column; }
    static INLINE Ints weights(const Stored* strip, int vector) { return read<Ints>(strip + vector * LANES * depth); }
    static INLINE Ints input(const Input* from) { return splat(read<int32_t>(from)); }
};

template <class Format, int Rows, int Strips>
struct Tile {
    static constexpr int vectors = Strips * STRIP_VECTORS;

    typename Format::Sum sums[Rows][vectors] = {};

    // Each sum takes its steps in order, so its bits do not depend on the tile's shape.
    // `look_ahead(step, strip)` is the caller's chance to prefetch one line.
    template <class LookAhead>
    INLINE void multiply(const typename Format::Input* inputs, Size row_stride,
                         const typename Format::Stored* const (&strips)[Strips], Size steps, LookAhead look_ahead) {
#pragma GCC unroll 2
        for (Size step = 0; step < steps; ++step) {
            const auto add = [&](int row, int v) __attribute__((always_inline)) {
                const auto* strip = strips[v / STRIP_VECTORS] + step * STRIP * Format::depth;
                sums[row][v] = Format::dot(sums[row][v], Format::weights(strip, v % STRIP_VECTORS),
                                           Format::input(inputs + row * row_stride + step * Format::depth));
            };
            UNROLL
            for (int strip = 0; strip < Strips; ++strip) look_ahead(step, strip);
            // The inner loop's operands stay in registers, so it is the shorter one.
            UNROLL
            for (int i = 0; i < Rows * vectors; ++i) {
                if (Rows < vectors) add(i % Rows, i / Rows);
                else add(i / vectors, i % vectors);
            }
        }
    }

    // Calls `use(row, first column, sum)`.
    template <class Use>
    INLINE void each(Use use) {
        UNROLL
        for (int i = 0; i < Rows * vectors; ++i) use(i / vectors, i % vectors * LANES, sums[i / vectors][i % vectors]);
    }
};

// How many strips a tile takes. Fewer rows take more, to keep enough sums in flight and more streams of memory open.
constexpr int strips_for(int rows) {
    const int fitting = REGISTER_SUMS / STRIP_VECTORS / rows;
    return fitting >= 4 ? 4 : fitting >= 2 ? 2 : 1;
}

// Calls `run` with min(rows, Most) as a constant.
template <int Most, class Run>
INLINE void with_rows(Size rows, Run run) {
    if constexpr (Most > 1)
        if (rows < Most) return with_rows<Most - 1>(rows, run);
    run(std::integral_constant<int, Most>());
}
