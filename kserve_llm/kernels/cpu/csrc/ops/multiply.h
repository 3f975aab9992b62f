// out = x @ weights.T + bias, in two phases: convert the rows of x, then multiply strip by strip.
//
// Each kind of matrix has a `with_product`, whose product can `prepare` a row and then `multiply_item`.
#pragma once

#include "../operands.h"

constexpr Size ROW_BLOCK = 96;  // rows that stay in the second-level cache while the strips pass
constexpr Size TOTALS_BYTES = ROW_BLOCK * 4 * STRIP * sizeof(float);  // an item has at most 4 strips

// In any format, a prepared row takes at most so many bytes for each input, once those are padded to whole steps.
constexpr Size INPUT_BYTES = 5, INPUT_STEP = 1024;

// The rows of one item: whole tiles, shared out evenly.
template <class Format>
Size row_block(Size tokens) {
    return round_up(divide_up(tokens, divide_up(tokens, ROW_BLOCK)), Format::rows);
}

template <class Weights>
struct Multiply {
    Weights matrix;
    const float* bias;
    Size tokens;
    Rows x, out;

    Scratch scratch() const {
        Scratch bytes;
        if (tokens) with_product(*this, [&](const auto& product) { bytes = product.scratch(); });
        return bytes;
    }

    void run(Worker& worker) const {
        if (tokens == 0) return;
        with_product(*this, [&](const auto& product) {
            worker.share(tokens, [&](Size row) { product.prepare(row, worker.shared); });
            worker.share(product.items(), [&](Size item) {
                product.multiply_item(item, worker.shared, reinterpret_cast<float*>(worker.own));
            });
        });
    }
};
