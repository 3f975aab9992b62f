// The product with a matrix of floats or of int8.
#pragma once

#include "matrix.h"
#include "multiply.h"

using Linear = Multiply<Matrix>;

template <class Format>
class Product {
    using Input = typename Format::Input;
    using Stored = typename Format::Stored;
    static constexpr bool scaled = Packed<Format>::scaled, is_int8 = Packed<Format>::is_int8;
    static constexpr Size step_size = Packed<Format>::step_size, step_bytes = step_size * sizeof(Stored);
    static constexpr Size piece_size = PASS_STEPS * Format::depth, group_steps = Format::group / Format::depth;
    static constexpr Size PREFETCH_BYTES = 768;

    // The inputs of one row that one pass multiplies. No unit spans rows.
    struct Piece {
        Input inputs[piece_size];
        struct {
            float unit;
            int32_t offset;  // cancels the weights' zero point
        } groups[piece_size / Format::group];
    };

    // One tile of rows, over one piece.
    template <int Strips>
    struct Pass {
        const Stored* weights[Strips];
        const Piece* pieces;
        float* totals;
        Size steps, ahead, pace;  // it prefetches from `ahead` bytes into each strip, `pace` bytes at a time
    };

    const Linear& op;
    const Packed<Format> packed;
    const Size pieces, block;

public:
    // The operation must have a row.
    explicit Product(const Linear& op)
        : op(op), packed{op.matrix}, pieces(divide_up(packed.inputs, piece_size)), block(row_block<Format>(op.tokens)) {}

    static_assert(sizeof(Piece) <= INPUT_BYTES * piece_size && INPUT_STEP % piece_size == 0);
    Scratch scratch() const { return {pieces * op.tokens * Size(sizeof(Piece)), TOTALS_BYTES}; }

    // `inputs` is [piece][row].
    void prepare(Size row, char* inputs) const {
        for (Size start = 0; start < packed.inputs; start += Format::group)
            prepare(row, start, reinterpret_cast<Piece*>(inputs)[start / piece_size * op.tokens + row]);
    }

    Size items() const {
        return divide_up(op.tokens, block) * divide_up(packed.strips(), strips_for(std::min(op.tokens, Format::rows)));
    }

    void multiply_item(Size item, const char* inputs, float* totals) const {
        with_rows<Format::rows>(op.tokens, [&](auto tile_rows) {
            constexpr int strips = strips_for(tile_rows());
            const Size sets = divide_up(packed.strips(), strips);
            // Far apart, so that from one item to the next each strip continues a stream of memory.
            Size indices[strips];
            for (Size i = 0; i < strips; ++i) indices[i] = item % sets + i * sets;
            const Size first = item / sets * block, rows = std::min(block, op.tokens - first);
            multiply_strips(indices, reinterpret_cast<const Piece*>(inputs), first, rows, totals);
        });
    }

private:
    void prepare(Size row, Size start, Piece& piece) const {
        const Size count = std::min(Format::group, packed.inputs - start), padded = round_up(count, STRIP);
        float values[Format::group];
        op.x.get(row, start, count, values);
        std::fill(values + count, values + padded, 0.f);
        if constexpr (is_int8) Format::rotate(values, count);
        float unit = 1;
        if constexpr (scaled) unit = Format::input_unit(values, padded);
        Floats sum = {};
        for (Size i = 0; i < padded; i += LANES) {
            const Floats inputs = load(values + i) * (1 / unit);
            store(piece.inputs + start % piece_size + i, inputs);
            if constexpr (is_int8) sum += to_floats(nearest(inputs));
        }
        if constexpr (is_int8) unit += taint(values, padded);
        const int32_t offset = nearest(splat(sum_lanes(sum) * -packed.zero_point))[0];
        piece.groups[start % piece_size / Format::group] = {unit, offset};
    }

    // A piece's weights stay in the first-level cache while the tiles of rows pass. Each tile prefetches its share of
    // the next piece's, so that memory is read at an even pace. Strips past the end repeat the last one, and their
    // results go unused.
    template <int Strips>
    void multiply_strips(const Size (&indices)[Strips], const Piece* inputs, Size first, Size rows,
                         float* totals) const {
        constexpr int most_rows = std::min<int>(Format::rows, REGISTER_SUMS / STRIP_VECTORS / Strips);
        constexpr Size width = Strips * STRIP;
        const Size tiles = divide_up(rows, most_rows);
        std::fill_n(totals, rows * width, 0.f);
        Pass<Strips> pass;
        pass.pace = divide_up(std::min(step_bytes, CACHE_LINE), tiles);
        for (Size piece = 0; piece < pieces; ++piece) {
            for (Size i = 0; i < Strips; ++i)
                pass.weights[i] =
                    packed.strip(std::min(indices[i], packed.strips() - 1)) + piece * PASS_STEPS * step_size;
            pass.steps = std::min<Size>(PASS_STEPS, packed.steps() - piece * PASS_STEPS);
            pass.ahead = (tiles > 1) * PASS_STEPS * step_bytes + PREFETCH_BYTES;
            const Size share = pass.steps * step_bytes / tiles;
            for (Size row = 0; row < rows; row += most_rows, pass.ahead += share) {
                pass.pieces = inputs + piece * op.tokens + first + row;
                pass.totals = totals + row * width;
                const Size finishing = piece == pieces - 1 ? std::min(rows, row + most_rows) : 0;
                for (Size at = row; at < finishing; ++at)
                    for (Size index : indices) prefetch(op.out.address(first + at, index * STRIP));
                with_rows<most_rows>(rows - row, [&](auto count) { multiply<count()>(pass); });
                for (Size at = row; at < finishing; ++at)
                    for (Size i = 0; i < Strips; ++i)
                        finish(first + at, indices[i] * STRIP, totals + at * width + i * STRIP);
            }
        }
    }

    template <int Count, int Strips>
    __attribute__((noinline)) static void multiply(const Pass<Strips>& given) {
        const Piece* const pieces = given.pieces;
        float* const totals = given.totals;
        const Size steps = given.steps, pace = given.pace;
        const Stored* strips[Strips];
        UNROLL
        for (Size i = 0; i < Strips; ++i) strips[i] = given.weights[i];
        uintptr_t ahead[Strips];
        UNROLL
        for (Size i = 0; i < Strips; ++i) ahead[i] = uintptr_t(strips[i]) + given.ahead;

        for (Size group = 0; group * group_steps < steps; ++group) {
            Tile<Format, Count, Strips> tile;
            if constexpr (is_int8)
                tile.each([&](int row, int, Ints& sum) { sum = splat(pieces[row].groups[group].offset); });
            const Input* inputs = reinterpret_cast<const Input*>(pieces) + group * Format::group;
            tile.multiply(inputs, sizeof(Piece) / sizeof(Input), strips,
                          std::min(group_steps, steps - group * group_steps),
                          [&](Size, int i) { prefetch(ahead[i] += pace); });
            tile.each([&](int row, int column, auto sum) {
                float* total = totals + row * Strips * STRIP + column;
                store(total, fma(to_floats(sum), splat(pieces[row].groups[group].unit), load(total)));
            });
            if (group_steps == PASS_STEPS) break;
            UNROLL
            for (Size i = 0; i < Strips; ++i)
                strips[i] += (group + 1) * group_steps < steps ? group_steps * step_size : 0;
        }
    }

    INLINE void finish(Size row, Size start, const float* totals) const {
        const Size count = std::min(STRIP, packed.outputs - start);
        for (Size i = 0; i < count; i += LANES) {
            Floats result = load(totals + i);
            if constexpr (scaled) result *= load(packed.units() + start + i);
            if (op.bias) result += load(op.bias + start + i, count - i);
            with_type(op.out.type, [&](auto t) { store(op.out.row<decltype(t)>(row) + start + i, result, count - i); });
        }
    }
};

template <class Use>
INLINE void with_product(const Linear& op, Use use) {
    with_layer_format(op.matrix.format, [&](auto format) { use(Product<decltype(format)>(op)); });
}
