// Recurrent layers. They take one token after another, so no bit depends on where a prompt was cut into chunks.
#pragma once

#include "../operands.h"

// Which state each sequence starts from, and where to store the state after each token. -1 is zeros, and nowhere.
struct StateLayout {
    Segments segments;
    const int32_t *reads, *writes;
    float* states;
    Size count;

    // Calls `run(sequence's rows, piece)` for so many pieces of each sequence.
    template <class Run>
    void share(Worker& worker, Size pieces, Run run) const {
        const Chunks chunks(worker, segments, std::max<Size>(segments.tokens, 1), [&](Size sequence, Size rows) {
            const int32_t* own = writes + segments.starts[sequence];
            const bool inside = std::max(reads[sequence], *std::max_element(own, own + rows)) < count;
            if (!inside) worker.fail("a state lies outside the layer's states");
            return inside;
        });
        worker.share(chunks.count() * pieces, [&](Size item) { run(chunks[item / pieces], item % pieces); });
    }
};

// A state is [taps - 1][channels].
struct Convolve {
    static constexpr Size PIECE = 512;  // channels

    StateLayout layout;
    Size channels, taps, silu;
    const float *weight, *bias;
    Rows x, out;

    Scratch scratch() const { return {0, Chunks::bytes(layout.segments) + (taps - 1) * PIECE * Size(sizeof(float))}; }

    void run(Worker& worker) const {
        float* before = reinterpret_cast<float*>(worker.own + Chunks::bytes(layout.segments));
        layout.share(worker, divide_up(channels, PIECE), [&](Chunks::Chunk rows, Size piece) {
            const Size first = piece * PIECE, width = std::min(PIECE, channels - first), kept = taps - 1;
            const auto state = [&](Size index, Size row) {
                return layout.states + (index * kept + row) * channels + first;
            };
            const auto input = [&](Size token) -> const float* {
                return token < 0 ? before + (token + kept) * PIECE : x.row(rows.first + token) + first;
            };
            // A copy, since the state that is read may be written too.
            for (Size row = 0, read = layout.reads[rows.sequence]; row < kept; ++row) {
                if (read < 0) std::fill_n(before + row * PIECE, width, 0.f);
                else std::copy_n(state(read, row), width, before + row * PIECE);
            }
            for (Size token = 0; token < rows.rows; ++token) {
                float* to = out.row(rows.first + token) + first;
                for (Size i = 0; i < width; i += LANES) {
                    const Size left = width - i;
                    Floats sum = bias ? load(bias + first + i, left) : Floats{};
                    for (Size tap = 0; tap < taps; ++tap)
                        sum = fma(load(weight + tap * channels + first + i, left),
                                  load(input(token - kept + tap) + i, left), sum);
                    store(to + i, silu ? sum * sigmoid(sum) : sum, left);
                }
                for (Size row = 0, write = layout.writes[rows.first + token]; write >= 0 && row < kept; ++row)
                    std::copy_n(input(token - kept + 1 + row), width, state(write, row));
            }
        });
    }
};

// A state is [head][band][key feature][the band's value features]. A band needs no other, and stays in the
// first-level cache while all of a sequence's tokens pass over it.
struct Scan {
    static constexpr int VECTORS = 4;
    static constexpr Size BAND = VECTORS * LANES;

    // What a token's inputs come to, for one head.
    struct Factors {
        float decay, strength, key_scale, query_scale;
    };

    StateLayout layout;
    Size heads, key_heads, key_dim, value_dim;
    const float *rates, *step_bias, *skip;
    Rows x, gates, out;

    Size band_bytes() const { return key_dim * BAND * sizeof(float); }

    Scratch scratch() const {
        return {0, Chunks::bytes(layout.segments) + band_bytes() + layout.segments.tokens * Size(sizeof(Factors))};
    }

    const float* query(Size token, Size head) const { return x.row(token) + head / (heads / key_heads) * key_dim; }
    const float* key(Size token, Size head) const { return query(token, head) + key_heads * key_dim; }

    void run(Worker& worker) const {
        char* own = worker.own + Chunks::bytes(layout.segments);
        float* unsaved = reinterpret_cast<float*>(own);
        Factors* factors = reinterpret_cast<Factors*>(own + band_bytes());
        layout.share(worker, heads, [&](Chunks::Chunk rows, Size head) {
            for (Size token = 0; token < rows.rows; ++token) factors[token] = factors_of(rows.first + token, head);
            for (Size first = 0; first < value_dim; first += BAND) {
                const auto band = [&](Size index) {
                    if (index < 0) return unsaved;
                    return layout.states + ((index * heads + head) * value_dim + first) * key_dim;
                };
                float* from = band(layout.reads[rows.sequence]);
                if (from == unsaved) std::fill_n(unsaved, key_dim * BAND, 0.f);
                for (Size token = 0; token < rows.rows; ++token) {
                    const Size row = rows.first + token, width = value_dim - first;
                    float* to = band(layout.writes[row]);
                    if (width >= BAND) advance(row, head, first, BAND, factors[token], from, to);
                    else advance(row, head, first, width, factors[token], from, to);
                    from = to;
                }
            }
        });
    }

    Factors factors_of(Size token, Size head) const {
        const float gate = gates.row(token)[head] + step_bias[head];
        const float step = gate > 20 ? gate : std::log1p(std::exp(gate)), decay = std::exp(step * rates[head]);
        if (skip) return {decay, step, 1, 1};
        const auto length = [&](const float* values) { return std::sqrt(sum_of_squares(values, key_dim) + 1e-6f); };
        return {decay, 1 / (1 + std::exp(-gates.row(token)[heads + head])), 1 / length(key(token, head)),
                1 / (length(query(token, head)) * std::sqrt(float(key_dim)))};
    }

    // Calls `run(vector, its first feature, the features from there on)` across a band.
    template <class Run>
    static INLINE void across(Size width, Run run) {
        UNROLL
        for (int vector = 0; vector < VECTORS; ++vector)
            if (vector * LANES < width) run(vector, vector * LANES, width - vector * LANES);
    }

    INLINE void advance(Size token, Size head, Size first, Size width, Factors factors, const float* from,
                        float* to) const {
        const float *queries = query(token, head), *keys = key(token, head);
        const float* values = x.row(token) + 2 * key_heads * key_dim + head * value_dim + first;
        const Size depth = key_dim;
        Floats recalled[VECTORS] = {}, updates[VECTORS] = {}, results[VECTORS] = {};
        for (Size i = 0; i < depth && !skip; ++i)
            across(width, [&](int v, Size at, Size left) __attribute__((always_inline)) {
                recalled[v] = fma(load(from + i * width + at, left), splat(keys[i]), recalled[v]);
            });
        across(width, [&](int v, Size at, Size left) __attribute__((always_inline)) {
            const Floats missing = load(values + at, left) - recalled[v] * (factors.decay * factors.key_scale);
            updates[v] = missing * (factors.strength * factors.key_scale);
        });
        for (Size i = 0; i < depth; ++i) {
            const Floats key = splat(keys[i]), query = splat(queries[i]);
            // The next band, which a decoding step reads from memory.
            for (Size line = 0; line < width * Size(sizeof(float)); line += CACHE_LINE)
                prefetch(uintptr_t(from + i * width) + depth * width * sizeof(float) + line);
            across(width, [&](int v, Size at, Size left) __attribute__((always_inline)) {
                const Floats state = fma(key, updates[v], load(from + i * width + at, left) * factors.decay);
                store(to + i * width + at, state, left);
                results[v] = fma(state, query, results[v]);
            });
        }
        float* result = out.row(token) + head * value_dim + first;
        across(width, [&](int v, Size at, Size left) __attribute__((always_inline)) {
            const Floats passed = skip ? load(values + at, left) * skip[head] : Floats{};
            store(result + at, results[v] * factors.query_scale + passed, left);
        });
    }
};
