// What a layer of BERT needs beside its products. All of it is float32.
#pragma once

#include "../operands.h"
#include "../tile.h"

// x = LayerNorm(x + residual)
struct LayerNorm {
    Size tokens, width;
    Rows x, residual;
    const float *weight, *bias;
    double eps;

    Scratch scratch() const { return {}; }

    void run(Worker& worker) const {
        worker.share(tokens, [&](Size token) {
            float* values = x.row(token);
            Floats total = {};
            for (Size i = 0; i < width; i += LANES) {
                const Floats sum = load(values + i, width - i) + load(residual.row(token) + i, width - i);
                store(values + i, sum, width - i);
                total += sum;
            }
            const float mean = sum_lanes(total) / width;
            for (Size i = 0; i < width; i += LANES) store(values + i, load(values + i, width - i) - mean, width - i);
            const float factor = 1 / std::sqrt(sum_of_squares(values, width) / width + float(eps));
            for (Size i = 0; i < width; i += LANES) {
                const Size count = width - i;
                const Floats normal = load(values + i, count) * factor;
                store(values + i, fma(normal, load(weight + i, count), load(bias + i, count)), count);
            }
        });
    }
};

// The exact GELU, in place: max(x, 0) less |x| times the normal distribution's tail beyond |x|.
struct Gelu {
    Size tokens, width;
    Rows x;

    Scratch scratch() const { return {}; }

    void run(Worker& worker) const {
        // A minimax fit of the tail's log2 from 0 to 6, which keeps the product within 1e-7.
        constexpr float FIT[] = {-7.32303814e-4f, 7.95372212e-3f, -5.32050119e-2f,
                                 -0.458934896f,   -1.15114492f,   -0.999999098f};
        worker.share(tokens, [&](Size token) {
            float* values = x.row(token);
            for (Size i = 0; i < width; i += LANES) {
                const Floats value = load(values + i, width - i), size = -max(splat(-6.f), -magnitude(value));
                Floats power = splat(2.90402607e-5f);
                UNROLL
                for (float term : FIT) power = fma(power, size, splat(term));
                store(values + i, fma(-size, power_of_two(power), max(Floats{}, value)), width - i);
            }
        });
    }
};

// Attention in which a token sees all of its own text, with no cache. An item is one head of one text.
struct TextAttention {
    Segments texts;
    Size longest, heads, width;
    Rows joined, out;  // a row of `joined` is the queries, the keys and the values

    using Format = FloatFormat<float>;
    static constexpr int ROWS = Format::rows, STRIPS = strips_for(ROWS);

    Size strips() const { return divide_up(width, STRIP); }

    Scratch scratch() const {
        const Size keys = round_up(longest, STRIP), features = strips() * STRIP;
        return {0, (2 * keys * features + ROWS * (keys + 2 * features)) * Size(sizeof(float))};
    }

    void run(Worker& worker) const {
        // Head by head, so that each thread's share has texts of every length.
        worker.share(heads * texts.sequences, [&](Size item) {
            const Size first = texts.starts[item % texts.sequences], stop = texts.starts[item % texts.sequences + 1];
            if (first < 0 || stop > texts.tokens || stop - first > longest)
                return worker.fail("a text's rows lie outside the batch, or are more than the longest's");
            if (first < stop) attend(first, stop - first, item / texts.sequences, reinterpret_cast<float*>(worker.own));
        });
    }

private:
    void attend(Size first, Size length, Size head, float* own) const {
        const Size padded = round_up(length, STRIP), features = strips() * STRIP;
        float* const keys = own;                         // [strip][feature][16 keys]
        float* const values = keys + padded * features;  // [strip][key][16 features]
        float* const scores = values + padded * features;
        float *const queries = scores + ROWS * padded, *const sums = queries + ROWS * features;
        const auto part = [&](Size token, int which) {
            return joined.row(first + token) + (which * heads + head) * width;
        };

        std::fill_n(keys + (padded - STRIP) * width, STRIP * width, 0.f);
        for (Size token = 0; token < length; ++token) {
            const float *key = part(token, 1), *value = part(token, 2);
            float* column = keys + token / STRIP * STRIP * width + token % STRIP;
            for (Size i = 0; i < width; ++i) column[i * STRIP] = key[i];
            for (Size i = 0; i < features; i += LANES)
                store(values + (i / STRIP * length + token) * STRIP + i % STRIP,
                      i < width ? load(value + i, width - i) : Floats{});
        }
        const float scale = LOG2_E / std::sqrt(float(width));  // scores are kept as powers of two
        for (Size token = 0; token < length; token += ROWS) {
            // Rows past the end repeat the last one, and their results go unused.
            for (Size row = 0; row < ROWS; ++row)
                for (Size i = 0; i < width; i += LANES)
                    store(queries + row * features + i,
                          load(part(std::min(token + row, length - 1), 0) + i, width - i) * scale);
            multiply(queries, features, keys, width, padded / STRIP, scores);
            float totals[ROWS];
            for (Size row = 0; row < ROWS; ++row) totals[row] = weigh(scores + row * padded, length, padded);
            multiply(scores, padded, values, length, strips(), sums);
            for (Size row = 0; row < std::min<Size>(ROWS, length - token); ++row)
                for (Size i = 0; i < width; i += LANES)
                    store(out.row(first + token + row) + head * width + i,
                          load(sums + row * features + i) * (1 / totals[row]), width - i);
        }
    }

    // Turns a row's scores into weights, and returns their sum.
    static INLINE float weigh(float* scores, Size length, Size padded) {
        Floats highest = splat(-INFINITY), total = {};
        for (Size i = padded - STRIP; i < padded; i += LANES)
            store(scores + i, lane_numbers() < int32_t(length - i) ? load(scores + i) : highest);
        for (Size i = 0; i < padded; i += LANES) highest = max(highest, load(scores + i));
        const float most = max_lanes(highest);
        for (Size i = 0; i < padded; i += LANES) {
            const Floats weight = power_of_two(load(scores + i) - most);
            store(scores + i, weight);
            total += weight;
        }
        return sum_lanes(total);
    }

    // `ROWS` rows times a matrix of `count` strips, each of `steps` steps.
    static void multiply(const float* rows, Size stride, const float* matrix, Size steps, Size count, float* to) {
        for (Size strip = 0; strip < count; strip += STRIPS)
            with_rows<STRIPS>(count - strip, [&](auto taken) {
                const float* strips[taken()];
                for (int i = 0; i < taken(); ++i) strips[i] = matrix + (strip + i) * steps * STRIP;
                Tile<Format, ROWS, taken()> tile;
                tile.multiply(rows, stride, strips, steps, [](Size, int) {});
                tile.each(
                    [&](int row, int column, Floats sum) { store(to + (row * count + strip) * STRIP + column, sum); });
            });
    }
};
