// out = x @ weights.T + bias, in two phases: convert the rows of x, then multiply panel by panel.
#pragma once

#include "matrix.h"

#ifndef ROW_BLOCK_
#define ROW_BLOCK_ 128
#endif
#ifndef AHEAD_
#define AHEAD_ 2048
#endif
constexpr Size ROW_BLOCK = ROW_BLOCK_;        // rows that stay in the second-level cache while the panels pass
constexpr Size PREFETCH_DISTANCE = AHEAD_; // bytes

struct Linear {
    Matrix matrix;
    const float* bias;
    Size tokens;
    Rows x, out;

    Scratch scratch() const;
    void run(Worker& worker) const;
};

template <class Format>
class Product {
    using Input = typename Format::Input;
    using Stored = typename Format::Stored;
    using Widened = typename Format::Widened;
    static constexpr bool scaled = Packed<Format>::scaled;
    static constexpr Size width = Packed<Format>::width, step_size = Packed<Format>::step_size;
    static constexpr Size group_steps = Format::group / Format::depth, step_bytes = step_size * sizeof(Stored);

    // One group of one row's inputs. No scale spans rows.
    struct Group {
        Input inputs[Format::group];
        float unit;
        int32_t offset; // cancels the weights' zero point
    };

    struct Own {
        float totals[ROW_BLOCK][width];
        Input widened[group_steps * step_size];
    };

    const Linear& op;
    const Packed<Format> packed;
    const Size groups;

public:
    explicit Product(const Linear& op) : op(op), packed{op.matrix}, groups(divide_up(packed.inputs, Format::group)) {}

    Scratch scratch() const { return {groups * op.tokens * Size(sizeof(Group)), sizeof(Own)}; }

    void run(Worker& worker) const {
        Group* inputs = reinterpret_cast<Group*>(worker.shared); // [group][row]
        worker.share(op.tokens, [&](Size row) {
            for (Size group = 0; group < groups; ++group) prepare(row, group, inputs[group * op.tokens + row]);
        });
        if (op.tokens == 0) return;
        const Size panels = packed.panels(), blocks = divide_up(op.tokens, ROW_BLOCK / Format::rows * Format::rows);
        const Size block = round_up(divide_up(op.tokens, blocks), Format::rows);
        worker.share(divide_up(op.tokens, block) * panels, [&](Size item) {
            const Size first = item / panels * block;
            multiply_panel(inputs, item % panels, first, std::min(block, op.tokens - first), *reinterpret_cast<Own*>(worker.own));
        });
    }

private:
    void prepare(Size row, Size group, Group& to) const {
        const Size count = std::min(Format::group, packed.inputs - group * Format::group), padded = round_up(count, LANES);
        float values[Format::group];
        op.x.get(row, group * Format::group, count, values);
        std::fill(values + count, values + padded, 0.f);
        to.unit = 1;
        if constexpr (scaled) to.unit = Format::input_unit(values, padded);
        const float inverse = 1 / to.unit;
        for (Size i = 0; i < padded; i += LANES) store(to.inputs + i, load(values + i) * inverse);
        to.offset = 0;
        if constexpr (Format::zero_point != 0)
            for (Size i = 0; i < count; ++i) to.offset -= Format::zero_point * to.inputs[i];
    }

    // A group's weights stay in the first-level cache while the tiles of rows pass. Each tile prefetches its share of
    // the next group's, so that memory is read at an even pace.
    void multiply_panel(const Group* inputs, Size panel, Size first, Size rows, Own& own) const {
        const Size tiles = divide_up(rows, Format::rows), pace = divide_up(step_bytes, tiles);
        for (Size group = 0; group < groups; ++group) {
            const Size steps = std::min(group_steps, packed.steps() - group * group_steps);
            const Stored* weights = packed.panel(panel) + group * group_steps * step_size;
            uintptr_t ahead = uintptr_t(weights) + PREFETCH_DISTANCE + (tiles > 1) * group_steps * step_bytes;
            for (Size row = 0; row < rows; row += Format::rows, ahead += steps * step_bytes / tiles) {
                const Pass pass{inputs + group * op.tokens + first + row, own.totals + row, group == 0, steps, ahead, pace};
                with_rows<Format::rows>(rows - row, [&](auto count) {
                    if constexpr (!std::is_void_v<Widened>) {
                        if (row > 0) return multiply<Widened, count(), false>(pass, own.widened, nullptr);
                        if (tiles > 1) return multiply<Format, count(), true>(pass, weights, own.widened);
                    }
                    multiply<Format, count(), false>(pass, weights, nullptr);
                });
                if (group == groups - 1)
                    for (Size i = row; i < std::min(rows, row + Format::rows); ++i) finish(first + i, panel, own.totals[i]);
            }
        }
    }

    struct Pass {
        const Group* inputs;
        float (*totals)[width];
        bool is_first;
        Size steps;
        uintptr_t ahead;
        Size pace;
    };

    template <class As, int Count, bool Keep>
    __attribute__((noinline)) static void multiply(const Pass& pass, const typename As::Stored* weights, Input* kept) {
        constexpr Size lines = divide_up(step_bytes, CACHE_LINE);
        Tile<As, Count, Format::strips> tile;
        if constexpr (Format::zero_point != 0) tile.each([&](int row, int, auto& sum) { sum += pass.inputs[row].offset; });
        const typename As::Stored* strips[Format::strips];
        UNROLL for (Size i = 0; i < Format::strips; ++i) strips[i] = weights + i * STRIP * Format::depth;
        const uintptr_t ahead = pass.ahead, pace = pass.pace;
        tile.multiply(reinterpret_cast<const Input*>(pass.inputs), sizeof(Group) / sizeof(Input), strips, step_size, pass.steps,
                      [&](Size step, int vector, auto loaded) {
                          if (vector < lines) prefetch(ahead + step * pace + vector * CACHE_LINE);
                          if constexpr (Keep) write(kept + step * step_size + vector * LANES * Format::depth, loaded);
                      });
        const Pass done = pass;
        tile.each([&](int row, int column, auto sum) {
            float* total = done.totals[row] + column;
            store(total, fma(to_floats(sum), splat(done.inputs[row].unit), done.is_first ? Floats{} : load(total)));
        });
    }

    INLINE void finish(Size row, Size panel, const float* totals) const {
        const Size start = panel * width, count = std::min(width, packed.outputs - start);
        for (Size i = 0; i < count; i += LANES) {
            Floats result = load(totals + i);
            if constexpr (scaled) result *= load(packed.units() + start + i);
            if (op.bias) result += load(op.bias + start + i, count - i);
            with_type(op.out.type, [&](auto t) { store(op.out.row<decltype(t)>(row) + start + i, result, count - i); });
        }
    }
};

inline Scratch Linear::scratch() const {
    Scratch bytes;
    with_layer_format(matrix.format, [&](auto format) { bytes = Product<decltype(format)>(*this).scratch(); });
    return bytes;
}

inline void Linear::run(Worker& worker) const {
    with_layer_format(matrix.format, [&](auto format) { Product<decltype(format)>(*this).run(worker); });
}
