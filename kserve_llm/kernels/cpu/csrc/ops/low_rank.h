// Each sequence's adapter, applied to its own rows: out = (out + x @ a.T @ b.T * scaling) * scale + shift.
#pragma once

#include "matrix.h"

struct LowRank {
    static constexpr Size PARTS = 3, CHUNK_ROWS = 24, PREFETCH_BYTES = 2048;

    // Empty where `b` has no outputs. A slot's parts are filled from the first.
    struct Part {
        Matrix a, b;
        Size start;
        double scaling;
        const float *scale, *shift;
    };

    const Part* parts;  // [slots][PARTS]
    Size slots, type, inputs, max_rank;
    Segments segments;
    const int32_t* adapter_slots;
    Rows x, out;

    Scratch scratch() const {
        const Size floats = CHUNK_ROWS * (round_up(max_rank, STRIP) + (x.type ? inputs : 0));
        return {0, Chunks::bytes(segments) + floats * Size(sizeof(float))};
    }

    void run(Worker& worker) const {
        const Chunks chunks(worker, segments, CHUNK_ROWS, [&](Size sequence, Size) {
            const Size slot = adapter_slots[sequence];
            if (slot >= slots) worker.fail("an adapter slot lies outside the table");
            return slot >= 0 && slot < slots && parts[slot * PARTS].b.outputs > 0;
        });
        worker.share(chunks.count() * PARTS, [&](Size item) {
            const Chunks::Chunk chunk = chunks[item / PARTS];
            const Part& part = parts[adapter_slots[chunk.sequence] * PARTS + item % PARTS];
            float* own = reinterpret_cast<float*>(worker.own + Chunks::bytes(segments));
            if (part.b.outputs)
                with_type(type, [&](auto t) { apply<decltype(t)>(part, chunk.first, chunk.rows, own); });
        });
    }

    template <class T>
    void apply(const Part& part, Size first, Size rows, float* reduced) const {
        const Size rank = round_up(part.a.outputs, STRIP);
        float* widened = reduced + CHUNK_ROWS * rank;
        if (x.type)
            for (Size row = 0; row < rows; ++row) x.get(first + row, 0, inputs, widened + row * inputs);
        multiply<T>(x.type ? widened : x.row(first), x.type ? inputs : x.stride, rows, part.a,
                    [&](Size row, Size column, Floats sum) { store(reduced + row * rank + column, sum); });
        const Floats scaling = splat(float(part.scaling));
        multiply<T>(reduced, rank, rows, part.b, [&](Size row, Size column, Floats sum) {
            const Size count = part.b.outputs - column;
            if (count <= 0) return;
            with_type(out.type, [&](auto t) {
                auto* to = out.row<decltype(t)>(first + row) + part.start + column;
                Floats result = fma(sum, scaling, load(to, count));
                if (part.scale) result *= load(part.scale + column, count);
                if (part.shift) result += load(part.shift + column, count);
                store(to, result, count);
            });
        });
    }

    template <class T, class Use>
    static void multiply(const float* from, Size stride, Size rows, const Matrix& matrix, Use use) {
        using Format = FloatFormat<T>;
        const Packed<Format> packed{matrix};
        for (Size row = 0; row < rows; row += Format::rows) {
            for (Size index = 0; index < packed.strips(); ++index) {
                const T* strip = packed.strip(index);
                Floats sums[Format::rows][STRIP_VECTORS];
                with_rows<Format::rows>(rows - row, [&](auto count) {
                    Tile<Format, count(), 1> tile;
                    tile.multiply(from + row * stride, stride, {strip}, packed.inputs,
                                  [&](Size step, int) { prefetch(uintptr_t(strip + step * STRIP) + PREFETCH_BYTES); });
                    tile.each([&](int i, int column, Floats sum) { sums[i][column / LANES] = sum; });
                });
                for (Size i = 0; i < std::min(Format::rows, rows - row); ++i)
                    for (Size v = 0; v < STRIP_VECTORS; ++v) use(row + i, index * STRIP + v * LANES, sums[i][v]);
            }
        }
    }
};
