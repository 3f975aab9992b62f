// Causal attention over the paged cache, with a running softmax.
//
// An item is one KV head for a few tokens of one sequence; each pair of a token and a query head is a row. Keys come
// in spans that start at fixed positions, and a key that a row cannot see adds an exact zero to its sums. So a row's
// bits do not depend on the rows beside it.
//
// A latent cache has no values: they are the end of each key. Its one head counts as several, each for a run of query
// heads, and an item turns a span's keys into the layout of values once for all its rows.
#pragma once

#include "cache.h"

struct Attention {
    Cache cache;
    Segments segments;
    const int32_t *context_lens, *block_tables;
    Size table_stride, table_width, group, heads, value_dim, window, chunked;
    double scale, soft_cap;
    const float* sinks;
    Rows queries, out;

    bool latent() const { return !cache.value_dim; }
    Size value_strips() const { return divide_up(value_dim, STRIP); }
    Size chunk_tokens() const { return divide_up(48, group); }
    Size oldest(Size position) const {
        return !window ? 0 : chunked ? position / window * window : std::max<Size>(0, position + 1 - window);
    }
    Scratch scratch() const;
    void run(Worker& worker) const;
};

template <class T>
class Attender {
    using Format = FloatFormat<T>;
    static constexpr Size SPAN = 128, WIDEST = 4 * STRIP;

    struct Row {
        Floats total;      // of the weights so far, by lane
        float most;        // the highest score so far
        Size first, stop;  // the keys that it sees
    };

    const Attention& op;
    const Cache cache;
    const Size head, cache_head, sums_width;
    const int32_t* const table;
    Row* const rows;
    float *const sums, *const queries;
    T* const latent_values;
    alignas(CACHE_LINE) float scores[Format::rows][SPAN + WIDEST];

public:
    static Size bytes(const Attention& op) {
        const Size floats = round_up(op.value_dim, WIDEST) + op.cache.key_dim;
        const Size latent = op.latent() * SPAN * op.value_strips() * STRIP * sizeof(T);
        return op.chunk_tokens() * op.group * (sizeof(Row) + floats * sizeof(float)) + latent;
    }

    Attender(const Attention& op, Size sequence, Size head, char* own)
        : op(op),
          cache(op.cache),
          head(head),
          cache_head(head * cache.heads / op.heads),
          sums_width(round_up(op.value_dim, WIDEST)),
          table(op.block_tables + sequence * op.table_stride),
          rows(reinterpret_cast<Row*>(own)),
          sums(reinterpret_cast<float*>(rows + op.chunk_tokens() * op.group)),
          queries(sums + op.chunk_tokens() * op.group * sums_width),
          latent_values(reinterpret_cast<T*>(queries + op.chunk_tokens() * op.group * cache.key_dim)) {}

    // False if a block lies outside the cache.
    bool attend(Size token, Size tokens, Size position) {
        const Size count = tokens * op.group;
        for (Size i = 0; i < count; ++i) start(i, token + i / op.group, position + i / op.group);
        const Size first = rows[0].first, stop = rows[count - 1].stop;
        for (Size block = first / STRIP; block * STRIP < stop; ++block)
            if (table[block] < 0 || table[block] >= cache.blocks) return false;
        for (Size span = first / SPAN * SPAN; span < stop; span += SPAN) {
            if (op.latent()) turn_keys(std::max(span, first / STRIP * STRIP), std::min(span + SPAN, stop));
            for (Size i = 0; i < count; i += Format::rows)
                with_rows<Format::rows>(count - i, [&](auto tile) { attend_span<tile()>(i, span); });
        }
        for (Size i = 0; i < count; ++i) finish(i, token + i / op.group);
        return true;
    }

private:
    Size block_at(size_t position) const { return table[position / STRIP]; }
    Size query_head(Size row) const { return head * op.group + row % op.group; }

    T* values_at(Size key) const {
        if (!op.latent()) return cache.values<T>(block_at(key), cache_head);
        return latent_values + key % SPAN / STRIP * op.value_strips() * STRIP * STRIP;
    }

    void turn_keys(Size first, Size stop) {
        for (Size key = first; key < stop; key += STRIP) {
            const T* from = cache.keys<T>(block_at(key), cache_head) + (cache.key_dim - op.value_dim) * STRIP;
            T* const values = values_at(key);
            for (Size feature = 0; feature < op.value_dim; ++feature, from += STRIP) {
                T* to = values + feature / STRIP * STRIP * STRIP + Format::place(feature % STRIP);
                UNROLL
                for (Size slot = 0; slot < STRIP; ++slot) to[slot * STRIP] = from[Format::place(slot)];
            }
        }
    }

    // Scores are kept as powers of two.
    void start(Size row, Size token, Size position) {
        rows[row] = {Floats{}, -1e30f, op.oldest(position), position + 1};
        std::fill_n(sums + row * sums_width, sums_width, 0.f);
        float* query = queries + row * cache.key_dim;
        op.queries.get(token, query_head(row) * cache.key_dim, cache.key_dim, query);
        const float factor = op.soft_cap ? op.scale * 2 / op.soft_cap : op.scale * LOG2_E;
        for (Size i = 0; i < cache.key_dim; ++i) query[i] *= factor;
    }

    void finish(Size row, Size token) {
        float total = sum_lanes(rows[row].total);
        if (op.sinks) total += exponential(splat(op.sinks[query_head(row)] - rows[row].most / LOG2_E))[0];
        float* sum = sums + row * sums_width;
        for (Size i = 0; i < op.value_dim; i += LANES) store(sum + i, load(sum + i) / total);
        op.out.set(token, query_head(row) * op.value_dim, op.value_dim, sum);
    }

    template <int Count>
    void attend_span(Size row, Size span) {
        constexpr int strips = strips_for(Count);
        const Size first = std::max(span, rows[row].first / STRIP * STRIP);
        const Size stop = std::min(span + SPAN, rows[row + Count - 1].stop);
        if (first >= stop) return;
        for (Size key = first; key < stop; key += strips * STRIP) score<Count, strips>(row, first, key, stop);
        for (Size i = 0; i < Count; ++i) weigh(row + i, scores[i], first, round_up(stop - first, STRIP));
        for (Size strip = 0; strip < op.value_strips(); strip += strips)
            add_values<Count, strips>(row, first, stop, strip);
    }

    // Strips past the end repeat the last one, and their results go unused. A decoding step has too few rows to hide
    // the wait for memory, so it prefetches: a span's values during its keys, and the next span's keys after that.
    template <int Count, int Strips>
    __attribute__((noinline)) void score(Size row, Size first, Size key, Size stop) {
        const T *strips[Strips], *values[Strips];
        UNROLL
        for (int i = 0; i < Strips; ++i) {
            const Size block = block_at(std::min(key + i * STRIP, stop - 1));
            strips[i] = cache.keys<T>(block, cache_head);
            values[i] = cache.values<T>(block, cache_head);
        }
        Tile<Format, Count, Strips> tile;
        tile.multiply(queries + row * cache.key_dim, cache.key_dim, strips, cache.key_dim, [&](Size step, int i) {
            if (Count < Format::rows) prefetch(uintptr_t(values[i]) + step * STRIP * sizeof(T));
        });
        tile.each([&](int i, int column, Floats sum) { store(scores[i] + key - first + column, sum); });
    }

    // Turns a row's scores into weights, and rescales its earlier sums if there is a new highest score.
    void weigh(Size index, float* weights, Size first, Size count) {
        Row& row = rows[index];
        if (op.soft_cap) {
            const float cap = op.soft_cap * LOG2_E;
            for (Size i = 0; i < count; i += LANES) store(weights + i, (2 * sigmoid(load(weights + i)) - 1) * cap);
        }
        std::fill(weights, weights + std::clamp<Size>(row.first - first, 0, count), -INFINITY);
        std::fill(weights + std::clamp<Size>(row.stop - first, 0, count), weights + count, -INFINITY);

        Floats highest = splat(row.most);
        for (Size i = 0; i < count; i += LANES) highest = max(highest, load(weights + i));
        const float most = max_lanes(highest);
        Floats total = row.total;
        if (most != row.most) {
            const Floats factor = power_of_two(splat(row.most - most));
            float* sum = sums + index * sums_width;
            for (Size i = 0; i < op.value_dim; i += LANES) store(sum + i, load(sum + i) * factor);
            total *= factor;
        }
        for (Size i = 0; i < count; i += LANES) {
            const Floats weight = power_of_two(load(weights + i) - most);
            store(weights + i, weight);
            total += weight;
        }
        row.total = total;
        row.most = most;
    }

    // Stops at the last key that was written, since a zero weight does not cancel a NaN.
    template <int Count, int Strips>
    __attribute__((noinline)) void add_values(Size row, Size first, Size stop, Size strip) {
        const Size last = rows[row + Count - 1].stop - 1;
        float* to = sums + row * sums_width + strip * STRIP;
        Tile<Format, Count, Strips> tile;
        tile.each([&](int i, int column, Floats& sum) { sum = load(to + i * sums_width + column); });
        for (Size key = first; key < stop; key += STRIP) {
            const T* values = values_at(key);
            const uintptr_t ahead = uintptr_t(cache.keys<T>(block_at(std::min(key + SPAN, last)), cache_head));
            const T* strips[Strips];
            UNROLL
            for (int i = 0; i < Strips; ++i)
                strips[i] = values + std::min(strip + i, op.value_strips() - 1) * STRIP * STRIP;
            tile.multiply(&scores[0][0] + key - first, SPAN + WIDEST, strips, std::min(STRIP, stop - key),
                          [&](Size step, int i) {
                              if (Count < Format::rows)
                                  prefetch(ahead + ((strip + i) * STRIP + step) * STRIP * sizeof(T));
                          });
        }
        tile.each([&](int i, int column, Floats sum) { store(to + i * sums_width + column, sum); });
    }
};

inline Scratch Attention::scratch() const { return {0, Chunks::bytes(segments) + Attender<float>::bytes(*this)}; }

inline void Attention::run(Worker& worker) const {
    const Chunks chunks(worker, segments, chunk_tokens(), [&](Size sequence, Size rows) {
        const bool fits = rows <= context_lens[sequence] && context_lens[sequence] <= table_width * STRIP;
        if (!fits) worker.fail("a context is shorter than its rows, or longer than its block table");
        return fits;
    });
    // Head by head, so that sequences which share a prefix find its blocks in the processor's cache.
    worker.share(heads * chunks.count(), [&](Size item) {
        const Chunks::Chunk chunk = chunks[item % chunks.count()];
        const Size position = context_lens[chunk.sequence] - (segments.starts[chunk.sequence + 1] - chunk.first);
        with_type(cache.type, [&](auto t) {
            Attender<decltype(t)> attender(*this, chunk.sequence, item / chunks.count(),
                                           worker.own + Chunks::bytes(segments));
            if (!attender.attend(chunk.first, chunk.rows, position)) worker.fail("a block lies outside the cache");
        });
    });
}
