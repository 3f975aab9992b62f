// A mixture of experts: see kernels/experts.py. All the experts' products share one phase, so threads wait as seldom
// as in a dense layer.
#pragma once

#include <cfloat>

#include "groups.h"
#include "linear.h"
#include "rowwise.h"

// Each token's choices, and their shares.
struct Route {
    static constexpr float LOWEST = -3e38f, BARRED = -INFINITY;

    Size tokens, count, chosen, is_sigmoid, normalizes, groups, kept_groups;
    const float *choice_bias, *scales;
    Rows logits;
    int32_t* choices;
    float* shares;

    Scratch scratch() const { return {0, 3 * round_up(count, LANES) * Size(sizeof(float))}; }

    void run(Worker& worker) const {
        float *scores = reinterpret_cast<float*>(worker.own), *keys = scores + round_up(count, LANES);
        worker.share(tokens, [&](Size token) {
            score(logits.row(token), scores);
            for (Size i = 0; i < count; ++i) {
                const float key = choice_bias ? scores[i] + choice_bias[i] : logits.row(token)[i];
                keys[i] = key > LOWEST ? std::min(key, FLT_MAX) : LOWEST;
            }
            if (kept_groups < groups) bar_groups(keys, keys + count);
            float total = 0;
            for (Size pair = token * chosen; pair < (token + 1) * chosen; ++pair) {
                choices[pair] = take_best(keys, count);
                total += shares[pair] = scores[choices[pair]];
            }
            for (Size pair = token * chosen; pair < (token + 1) * chosen; ++pair) {
                if (normalizes) shares[pair] /= total + 1e-20f;
                if (scales) shares[pair] *= scales[choices[pair]];
            }
        });
    }

private:
    void score(const float* from, float* scores) const {
        const float most = *std::max_element(from, from + count);
        for (Size i = 0; i < count; i += LANES) {
            const Floats values = load(from + i, count - i);
            store(scores + i, is_sigmoid ? sigmoid(values) : exponential(values - most));
        }
        if (is_sigmoid) return;
        float total = 0;
        for (Size i = 0; i < count; ++i) total += scores[i];
        for (Size i = 0; i < count; i += LANES) store(scores + i, load(scores + i) / total);
    }

    void bar_groups(float* keys, float* ranks) const {
        const Size size = count / groups;
        for (Size group = 0; group < groups; ++group) {
            float best[2] = {};
            std::partial_sort_copy(keys + group * size, keys + (group + 1) * size, best, best + 2,
                                   [](float left, float right) { return left > right; });
            ranks[group] = best[0] / 2 + best[1] / 2;
        }
        for (Size kept = 0; kept < kept_groups; ++kept) take_best(ranks, groups);
        for (Size group = 0; group < groups; ++group)
            if (ranks[group] != BARRED) std::fill_n(keys + group * size, size, BARRED);
    }

    static Size take_best(float* keys, Size count) {
        float* best = std::max_element(keys, keys + count);
        *best = BARRED;
        return best - keys;
    }
};

// From the choices to the layer's result. Past the sort, a row is a pair, and each expert's rows lie together.
struct Experts {
    static constexpr Size PARTS = 2;

    // Some outputs of one expert's matrix. An unused part has none.
    struct Part {
        Size outputs, start, is_grouped;
        const float* bias;
        union {
            Matrix matrix;
            GroupedMatrix grouped;
        };
    };

    const Part* parts;  // [gate and up, then down][count][PARTS]
    Size count, chosen, hidden, width;
    Size columns;  // the most that any matrix has
    Size weighs_inputs, is_gelu;
    double sharpness, limit, offset;
    // [count + 1], where each expert's rows start. A thread that lags counts its items from these, so no later
    // operation on the tape may write them.
    int32_t* starts;
    Size tokens;
    const int32_t* choices;
    const float* shares;
    int32_t *order, *places;
    Rows gate_up, activated, results, x, out, shared, shared_gate;

    Scratch scratch() const {
        return {tokens * chosen * PARTS * row_bytes(), TOTALS_BYTES + (count + 1) * Size(sizeof(Size))};
    }

    void run(Worker& worker) const {
        if (tokens == 0) return;
        worker.share(1, [&](Size) { sort(); });
        multiply(worker, parts, gate_up, [&](Size row) { return x.row(order[row] / chosen); });
        multiply(worker, parts + count * PARTS, results, [&](Size row) { return activate(row); });
        worker.share(tokens, [&](Size token) { add_up(token); });
    }

private:
    Size row_bytes() const { return INPUT_BYTES * round_up(columns, INPUT_STEP); }

    void sort() const {
        std::fill_n(starts, count + 1, 0);
        for (Size pair = 0; pair < tokens * chosen; ++pair) ++starts[choices[pair]];
        for (Size expert = 0; expert < count; ++expert) starts[expert + 1] += starts[expert];
        for (Size pair = tokens * chosen; pair--;) order[places[pair] = --starts[choices[pair]]] = pair;
    }

    // Calls `use(product, its prepared inputs)` for each of an expert's parts.
    template <class Use>
    void each_product(Worker& worker, const Part* table, Size expert, float* input, Rows to, Use use) const {
        const Size first = starts[expert], rows = starts[expert + 1] - first;
        for (Size index = 0; rows && index < PARTS; ++index) {
            const Part& part = table[expert * PARTS + index];
            if (!part.outputs) return;
            char* prepared = worker.shared + (index * tokens * chosen + first) * row_bytes();
            const Rows from{input, 0, 0}, own{to.row(first) + part.start, to.stride, 0};
            const auto visit = [&](const auto& product) { use(product, prepared); };
            if (part.is_grouped) with_product(GroupedLinear{part.grouped, part.bias, rows, from, own}, visit);
            else with_product(Linear{part.matrix, part.bias, rows, from, own}, visit);
        }
    }

    template <class Input>
    void multiply(Worker& worker, const Part* table, Rows to, Input input) const {
        worker.share(tokens * chosen, [&](Size row) {
            const Size expert = choices[order[row]];
            each_product(worker, table, expert, input(row), to,
                         [&](const auto& product, char* prepared) { product.prepare(row - starts[expert], prepared); });
        });
        multiply_prepared(worker, table, to);
    }

    void multiply_prepared(Worker& worker, const Part* table, Rows to) const {
        Size* before = reinterpret_cast<Size*>(worker.own + TOTALS_BYTES);  // each expert's first item
        before[0] = 0;
        for (Size expert = 0; expert < count; ++expert) {
            before[expert + 1] = before[expert];
            each_product(worker, table, expert, nullptr, to,
                         [&](const auto& product, char*) { before[expert + 1] += product.items(); });
        }
        worker.share(before[count], [&](Size item) {
            const Size expert = std::upper_bound(before, before + count, item) - before - 1;
            item -= before[expert];
            each_product(worker, table, expert, nullptr, to, [&](const auto& product, char* prepared) {
                if (item >= 0 && item < product.items())
                    product.multiply_item(item, prepared, reinterpret_cast<float*>(worker.own));
                item -= product.items();
            });
        });
    }

    float* activate(Size row) const {
        const float *from = gate_up.row(row), share = weighs_inputs ? shares[order[row]] : 1;
        const Floats most = splat(float(limit));
        for (Size i = 0; i < width; i += LANES) {
            Floats gate = load(from + i, width - i) * share, up = load(from + width + i, width - i) * share;
            gate = gate > most ? most : gate;
            up = up > most ? most : up < -most ? -most : up;
            gate = is_gelu ? gelu_tanh(gate) : gate * sigmoid(gate * float(sharpness));
            store(activated.row(row) + i, gate * (up + float(offset)), width - i);
        }
        return activated.row(row);
    }

    void add_up(Size token) const {
        const Floats opening = shared_gate.data ? sigmoid(splat(*shared_gate.row(token))) : splat(1.f);
        for (Size i = 0; i < hidden; i += LANES) {
            Floats total = {};
            for (Size pair = token * chosen; pair < (token + 1) * chosen; ++pair) {
                const Floats result = load(results.row(places[pair]) + i, hidden - i);
                total = fma(result, splat(weighs_inputs ? 1 : shares[pair]), total);
            }
            if (shared.data) total = fma(load(shared.row(token) + i, hidden - i), opening, total);
            store(out.row(token) + i, total, hidden - i);
        }
    }
};
