// What operations point at. Every field is one 64-bit word, in the order that the Python binding writes them.
#pragma once

#include "team.h"
#include "vector.h"

// Calls `run` with a value of the type that a code stands for.
template <class Run>
INLINE void with_type(Size type, Run run) {
    if (type == 0) run(float());
    else if (type == 1) run(BFloat());
    else run(Half());
}

// One row of values for each token.
struct Rows {
    void* data;
    Size stride, type;

    template <class T = float>
    T* row(Size index) const {
        return static_cast<T*>(data) + index * stride;
    }

    uintptr_t address(Size index, Size column) const {
        return uintptr_t(data) + (index * stride + column) * (type ? 2 : 4);
    }

    template <class To>
    INLINE void get(Size index, Size column, Size count, To* to) const {
        with_type(type, [&](auto t) { convert(row<decltype(t)>(index) + column, to, count); });
    }

    INLINE void set(Size index, Size column, Size count, const float* from) const {
        with_type(type, [&](auto t) { convert(from, row<decltype(t)>(index) + column, count); });
    }
};

// A row of output for each id, from the weights that a matrix has for that id.
struct Lookup {
    const void* ids;
    Size id_bytes, tokens;
    Rows out;

    // `unpack(id, values)` leaves the weights at the start of the thread's own scratch memory.
    template <class Unpack>
    void run(Worker& worker, Size outputs, Size inputs, Unpack unpack) const {
        worker.share(tokens, [&](Size token) {
            const Size id =
                id_bytes == 4 ? static_cast<const int32_t*>(ids)[token] : static_cast<const Size*>(ids)[token];
            if (id < 0 || id >= outputs) return worker.fail("an id lies outside the weights");
            float* values = reinterpret_cast<float*>(worker.own);
            unpack(id, values);
            out.set(token, 0, inputs, values);
        });
    }
};

struct Segments {
    const int32_t* starts;
    Size sequences, tokens;
};

// The rows of the sequences that `wanted` accepts, cut into runs of at most `most` rows.
class Chunks {
public:
    struct Chunk {
        Size sequence, first, rows;
    };

    // Taken from the start of the thread's own scratch memory.
    static Size bytes(const Segments& segments) {
        return round_up((segments.sequences + 1) * sizeof(Size), CACHE_LINE);
    }

    template <class Wanted>
    Chunks(Worker& worker, const Segments& segments, Size most, Wanted wanted)
        : segments(segments), most(most), before(reinterpret_cast<Size*>(worker.own)) {
        before[0] = 0;
        for (Size i = 0; i < segments.sequences; ++i) {
            const Size start = segments.starts[i], stop = segments.starts[i + 1];
            before[i + 1] = before[i];
            if (start >= stop) continue;
            if (start < 0 || stop > segments.tokens) worker.fail("a sequence's rows lie outside the batch");
            else if (wanted(i, stop - start)) before[i + 1] += divide_up(stop - start, most);
        }
    }

    Size count() const { return before[segments.sequences]; }

    Chunk operator[](Size index) const {
        const Size sequence = std::upper_bound(before, before + segments.sequences, index) - before - 1;
        const Size first = segments.starts[sequence] + (index - before[sequence]) * most;
        return {sequence, first, std::min(most, segments.starts[sequence + 1] - first)};
    }

private:
    const Segments segments;
    const Size most;
    Size* const before;
};
