// The library's entry points. A tape is a list of operations, each a code, a number of words, and that many words.
// The whole of it runs in one parallel region, on the OpenMP threads that torch uses.
#pragma once

#include <omp.h>

#include <cstdlib>
#include <memory>
#include <new>

#include "ops/attention.h"
#include "ops/encoder.h"
#include "ops/experts.h"
#include "ops/groups.h"
#include "ops/linear.h"
#include "ops/low_rank.h"
#include "ops/recurrent.h"
#include "ops/rowwise.h"

template <class... Ops>
struct Operations {
    // False at an operation that this build does not know.
    template <class Visit>
    static bool each(const Size* tape, Size words, Visit visit) {
        for (const Size* at = tape; at < tape + words; at += 2 + at[1]) {
            Size code = 0;
            if (!((at[0] == code++ && at[1] * sizeof(Size) == sizeof(Ops) && (visit(read<Ops>(at + 2)), true)) || ...))
                return false;
        }
        return true;
    }
};

// In the order of `Op` in native.py.
using Tape = Operations<Pack, Unpack, Linear, LowRank, RmsNorm, Rope, GatedActivation, WriteCache, Attention,
                        GroupedLinear, GroupedUnpack, Convolve, Scan, Route, Experts, LayerNorm, Gelu, TextAttention,
                        Add>;

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT Size packed_bytes(Size format, Size outputs, Size inputs) {
    Size bytes = 0;
    with_format(format, [&](auto f) { bytes = Packed<decltype(f)>{{nullptr, format, outputs, inputs}}.bytes(); });
    return bytes;
}

// Returns null, or what went wrong.
EXPORT const char* run_tape(const Size* tape, Size words, int threads) {
    Scratch most;
    const bool known = Tape::each(tape, words, [&](const auto& op) {
        const Scratch bytes = op.scratch();
        most = {std::max(most.shared, round_up(bytes.shared, sizeof(Cursor))),
                std::max(most.own, round_up(bytes.own, sizeof(Cursor)))};
    });
    if (!known) return "the library was built from other sources: build it again";

    const Size cursor_bytes = threads * sizeof(Cursor);
    const std::unique_ptr<char, void (*)(void*)> memory(
        static_cast<char*>(std::aligned_alloc(sizeof(Cursor), cursor_bytes + most.shared + threads * most.own)),
        std::free);
    if (!memory) return "out of memory";
    Team team{new (memory.get()) Cursor[threads](), memory.get() + cursor_bytes};

#pragma omp parallel num_threads(threads)
    {
        // The same rounding on every thread.
        const auto modes = float_modes();
        set_float_modes(FLOAT_MODES);
        const int index = omp_get_thread_num();
        Worker worker(team, index, omp_get_num_threads(), team.scratch + most.shared + index * most.own);
        Tape::each(tape, words, [&](const auto& op) { op.run(worker); });
        set_float_modes(modes);
    }
    return team.fault;
}
