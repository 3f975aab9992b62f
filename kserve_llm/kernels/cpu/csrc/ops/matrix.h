// Packed weights: [strip][step][16 columns][depth], and then each column's unit if they are integers.
// A column is one output feature. Strips and steps are padded with zeros.
#pragma once

#include "../int8.h"
#include "../operands.h"

struct Matrix {
    char* data;
    Size format, outputs, inputs;
};

template <class Format>
struct Packed : Matrix {
    using Stored = typename Format::Stored;
    static constexpr bool scaled = std::is_integral_v<Stored>, is_int8 = std::is_base_of_v<ByteFormat, Format>;
    static constexpr int zero_point = std::is_unsigned_v<Stored> * ByteFormat::zero_point;
    static constexpr Size step_size = STRIP * Format::depth;

    Size strips() const { return divide_up(outputs, STRIP); }
    Size steps() const { return divide_up(inputs, Format::depth); }
    Stored* strip(Size index) const { return reinterpret_cast<Stored*>(data) + index * steps() * step_size; }
    Stored* column(Size index) const { return strip(index / STRIP) + Format::place(index % STRIP) * Format::depth; }
    float* units() const { return reinterpret_cast<float*>(strip(strips())); }
    Size bytes() const { return strips() * (steps() * step_size * sizeof(Stored) + scaled * STRIP * sizeof(float)); }
};

// A layer's format is its type's code, or 3 for int8.
template <class Run>
INLINE void with_layer_format(Size format, Run run) {
    if (format == 0) run(FloatFormat<float>());
    else if (format == 1) run(BFloatFormat());
    else if (format == 2) run(FloatFormat<Half>());
    else run(Int8Format());
}

// An adapter's factors are always widened to float32, and have 4 plus their type's code.
template <class Run>
INLINE void with_format(Size format, Run run) {
    if (format < 4) with_layer_format(format, run);
    else with_type(format - 4, [&](auto t) { run(FloatFormat<decltype(t)>()); });
}

// Room for one column as float32, and once more as stored.
inline Scratch column_scratch(const Matrix& matrix) {
    return {0, 2 * round_up(matrix.inputs, STRIP) * Size(sizeof(float))};
}

struct Pack {
    Rows source;
    Matrix matrix;

    Scratch scratch() const { return column_scratch(matrix); }

    void run(Worker& worker) const {
        with_format(matrix.format, [&](auto format) {
            const Packed<decltype(format)> packed{matrix};
            worker.share(packed.strips(), [&](Size strip) {
                for (Size i = 0; i < STRIP; ++i) pack_column(packed, strip * STRIP + i, worker.own);
            });
        });
    }

    template <class Format>
    void pack_column(const Packed<Format> packed, Size index, char* own) const {
        const Size padded = round_up(packed.inputs, STRIP), count = index < packed.outputs ? packed.inputs : 0;
        float* values = reinterpret_cast<float*>(own);
        auto* stored = reinterpret_cast<typename Format::Stored*>(values + padded);
        if (count) source.get(index, 0, count, values);
        std::fill(values + count, values + padded, 0.f);
        if constexpr (Packed<Format>::is_int8) Format::rotate(values, count);
        if constexpr (Packed<Format>::scaled) {
            const float unit = packed.units()[index] = Format::weight_unit(values, padded) + taint(values, padded);
            for (Size i = 0; i < padded; i += LANES)
                store(stored + i, to_floats(nearest(load(values + i) / unit) + packed.zero_point));
        } else {
            convert(values, stored, padded);
        }
        auto* column = packed.column(index);
        for (Size step = 0; step < packed.steps(); ++step)
            std::memcpy(column + step * packed.step_size, stored + step * Format::depth,
                        Format::depth * sizeof *stored);
    }
};

// Reads columns back, for a tied embedding.
struct Unpack {
    Matrix matrix;
    Lookup lookup;

    Scratch scratch() const { return column_scratch(matrix); }

    void run(Worker& worker) const {
        lookup.run(worker, matrix.outputs, matrix.inputs, [&](Size id, float* values) {
            with_layer_format(matrix.format,
                              [&](auto format) { unpack_column(Packed<decltype(format)>{matrix}, id, values); });
        });
    }

    template <class Format>
    static void unpack_column(const Packed<Format> packed, Size index, float* values) {
        auto* stored = reinterpret_cast<typename Format::Stored*>(values + round_up(packed.inputs, STRIP));
        const auto* column = packed.column(index);
        for (Size step = 0; step < packed.steps(); ++step)
            std::memcpy(stored + step * Format::depth, column + step * packed.step_size,
                        Format::depth * sizeof *stored);
        convert(stored, values, packed.inputs);
        if constexpr (Packed<Format>::scaled)
            for (Size i = 0; i < packed.inputs; ++i)
                values[i] = (values[i] - packed.zero_point) * packed.units()[index];
        if constexpr (Packed<Format>::is_int8) Format::rotate(values, packed.inputs, true);
    }
};
