// Operations on one float32 row at a time.
#pragma once

#include "../operands.h"

struct RmsNorm {
    Size tokens, heads, width;
    Rows x, out, residual;
    const float* weight;
    double eps;

    Scratch scratch() const { return {}; }

    void run(Worker& worker) const {
        worker.share(tokens, [&](Size token) {
            for (Size start = 0; start < heads * width; start += width) {
                const float* values = x.row(token) + start;
                if (residual.data) {
                    float* sum = residual.row(token) + start;
                    for (Size i = 0; i < width; i += LANES)
                        store(sum + i, load(sum + i, width - i) + load(values + i, width - i), width - i);
                    values = sum;
                }
                const float factor = 1 / std::sqrt(sum_of_squares(values, width) / width + float(eps));
                float* to = out.row(token) + start;
                for (Size i = 0; i < width; i += LANES)
                    store(to + i, load(values + i, width - i) * factor * load(weight + i, width - i), width - i);
            }
        });
    }
};

struct Rope {
    Size tokens, query_heads, key_heads, width;
    Rows queries, keys, table;
    Size positions, half, adjacent;
    const int32_t* rows;

    Scratch scratch() const { return {}; }

    void run(Worker& worker) const {
        worker.share(tokens, [&](Size token) {
            if (rows[token] < 0 || rows[token] >= positions)
                return worker.fail("a position lies outside the RoPE table");
            const float* angles = table.row(rows[token]);
            for (Size head = 0; head < query_heads; ++head) rotate(queries.row(token) + head * width, angles);
            for (Size head = 0; head < key_heads; ++head) rotate(keys.row(token) + head * width, angles);
        });
    }

    void rotate(float* head, const float* angles) const {
        if (adjacent) return rotate_neighbours(head, angles);
        for (Size i = 0; i < half; i += LANES) {
            const Size count = half - i;
            const Floats cos = load(angles + i, count), sin = load(angles + half + i, count);
            const Floats first = load(head + i, count), second = load(head + half + i, count);
            store(head + i, first * cos - second * sin, count);
            store(head + half + i, second * cos + first * sin, count);
        }
    }

    void rotate_neighbours(float* pair, const float* angles) const {
        for (Size i = 0; i < half; ++i, pair += 2) {
            const float cos = angles[i], sin = angles[half + i], first = pair[0], second = pair[1];
            pair[0] = first * cos - second * sin;
            pair[1] = second * cos + first * sin;
        }
    }
};

struct Add {
    Size tokens, width;
    Rows x, out;
    double scale;

    Scratch scratch() const { return {}; }

    void run(Worker& worker) const {
        worker.share(tokens, [&](Size token) {
            const float* from = x.row(token);
            float* to = out.row(token);
            for (Size i = 0; i < width; i += LANES)
                store(to + i, (load(to + i, width - i) + load(from + i, width - i)) * float(scale), width - i);
        });
    }
};

// (1 + tanh(u)) / 2 is sigmoid(2u).
INLINE Floats gelu_tanh(Floats x) { return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x)); }

struct GatedActivation {
    enum Kind : Size { SILU, GELU_TANH, SIGMOID, IDENTITY };  // in the order of `Activation` in base.py

    Size tokens, width;
    Kind kind;
    Rows gates, ups, out;

    Scratch scratch() const { return {}; }

    void run(Worker& worker) const {
        worker.share(tokens, [&](Size token) {
            const float *from = gates.row(token), *up = ups.row(token);
            float* to = out.row(token);
            for (Size i = 0; i < width; i += LANES) {
                Floats gate = load(from + i, width - i);
                if (kind == GELU_TANH) gate = gelu_tanh(gate);
                else if (kind == SILU) gate *= sigmoid(gate);
                else if (kind == SIGMOID) gate = sigmoid(gate);
                store(to + i, gate * load(up + i, width - i), width - i);
            }
        });
    }
};
