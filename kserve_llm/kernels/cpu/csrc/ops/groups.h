// Quantized checkpoints' matrices: `GroupedWeight` in kernels/groups.py, packed by cpu/groups.py.
//
// A strip is a row of records, each for a piece of 256 inputs: its scales, and then its runs of codes. A weight is
// `scale * code + offset`, so a group adds `scale * dot(codes, inputs) + offset * sum(inputs)` to its output.
#pragma once

#include "../codes.h"
#include "multiply.h"

constexpr Size PIECE = 256;

struct GroupedMatrix {
    const char* data;
    const int32_t* order;  // null if column i multiplies input i
    Size kind, outputs, inputs, columns, strip_bytes, record_bytes;
    Size scale_type, span_shift, zero;
    Size mins, sub_scales, sub_mins, zeros, codes;  // where each starts in a record, or 0. Scales come first

    Size strips() const { return divide_up(outputs, STRIP); }
    Size pieces() const { return divide_up(columns, PIECE); }
    Size runs(Size piece) const { return std::min(PIECE, columns - piece * PIECE) / RUN; }
    const char* record(Size strip, Size piece) const { return data + strip * strip_bytes + piece * record_bytes; }
    Size input(Size column) const { return order ? order[column] : column < inputs ? column : -1; }
};

// One record's scales and offsets, as floats.
template <Size Group>
struct Factors {
    struct {
        Floats scale, offset;
    } groups[PIECE / Group][STRIP_VECTORS];

    __attribute__((noinline)) void read(const GroupedMatrix& matrix, const char* record) {
        with_type(matrix.scale_type, [&](auto type) {
            if (matrix.sub_scales) read_as<decltype(type), true>(matrix, record);
            else read_as<decltype(type), false>(matrix, record);
        });
    }

private:
    // With sub-scales, a record has one row of each kind of float, and one of each kind of integer for every group.
    template <class Float, bool Sub>
    INLINE void read_as(const GroupedMatrix matrix, const char* record) {
        const Floats zero = splat(float(matrix.zero));
        UNROLL
        for (int v = 0; v < STRIP_VECTORS; ++v) {
            const auto part = [&](auto type, Size start, Size row) {
                return load(reinterpret_cast<const decltype(type)*>(record + start) + row * STRIP + v * LANES);
            };
            Floats scale, min = {};
            UNROLL
            for (Size group = 0; group < PIECE / Group; ++group) {
                const Size row = Sub ? group : group * Group >> matrix.span_shift;
                if (!Sub || group == 0) {
                    scale = part(Float(), 0, row);
                    if (matrix.mins) min = part(Float(), matrix.mins, row);
                }
                const Floats own = Sub ? scale * part(int8_t(), matrix.sub_scales, row) : scale;
                const Floats own_min = Sub && matrix.sub_mins ? min * part(int8_t(), matrix.sub_mins, row) : min;
                const Floats own_zero = matrix.zeros ? zero + part(int8_t(), matrix.zeros, row) : zero;
                groups[group][v] = {own, fma(-own, own_zero, -own_min)};
            }
        }
    }
};

using GroupedLinear = Multiply<GroupedMatrix>;

template <class Codes>
class GroupedProduct {
    using Input = typename Codes::Input;
    using Weights = typename Codes::Weights;
    static constexpr Size group = Codes::group, run_steps = RUN / Codes::depth, group_steps = group / Codes::depth;
    static constexpr int STRIPS = 4;  // strips that take turns, each a stream of memory
    static constexpr int VECTORS = std::max(2, STRIP_VECTORS), TILE_STRIPS = VECTORS / STRIP_VECTORS;
    static constexpr Size PREFETCH_BYTES = 1024;
    static constexpr Size PREFETCHES = Codes::run_bytes / CACHE_LINE + 2;  // in a run: enough for its scales too

    // One row's inputs to a record. No unit spans rows.
    struct Piece {
        Input inputs[PIECE];
        struct {
            float unit, sum;
        } groups[PIECE / group];
    };

    // One tile of rows, over a record of each of the tile's strips.
    struct Pass {
        Factors<group> factors[TILE_STRIPS];
        const char* codes[TILE_STRIPS];
        uintptr_t ahead[TILE_STRIPS];  // it prefetches from here, `pace` bytes for each of its prefetches
        Size pace, runs;
        const Piece* pieces;
        float* totals;
    };

    const GroupedLinear& op;
    const GroupedMatrix& matrix;
    const Size block, sets;

public:
    // The operation must have a row.
    explicit GroupedProduct(const GroupedLinear& op)
        : op(op), matrix(op.matrix), block(row_block<Codes>(op.tokens)), sets(divide_up(matrix.strips(), STRIPS)) {}

    static_assert(sizeof(Piece) <= INPUT_BYTES * PIECE && INPUT_STEP % PIECE == 0);
    Scratch scratch() const { return {matrix.pieces() * op.tokens * Size(sizeof(Piece)), TOTALS_BYTES}; }

    // `inputs` is [piece][row].
    void prepare(Size row, char* inputs) const {
        for (Size piece = 0; piece < matrix.pieces(); ++piece)
            prepare(row, piece, reinterpret_cast<Piece*>(inputs)[piece * op.tokens + row]);
    }

    Size items() const { return divide_up(op.tokens, block) * sets; }

    // `totals` is [row][strip].
    void multiply_item(Size item, const char* prepared, float* totals) const {
        const Piece* inputs = reinterpret_cast<const Piece*>(prepared);
        const Size first = item / sets * block, rows = std::min(block, op.tokens - first);
        // Far apart, so that from one item to the next each strip continues a stream of memory.
        Size strips[STRIPS];
        for (Size i = 0; i < STRIPS; ++i) strips[i] = item % sets + i * sets;
        std::fill_n(totals, rows * STRIPS * STRIP, 0.f);
        for (Size piece = 0; piece < matrix.pieces(); ++piece)
            for (Size i = 0; i < STRIPS; i += TILE_STRIPS)
                multiply_records(strips + i, piece, inputs, first, rows, totals + i * STRIP);
        for (Size i = 0; i < rows * STRIPS; ++i)
            finish(first + i / STRIPS, strips[i % STRIPS] * STRIP, totals + i * STRIP);
    }

private:
    void prepare(Size row, Size index, Piece& piece) const {
        const Size start = index * PIECE, count = matrix.runs(index) * RUN;
        float values[PIECE];
        if (!matrix.order && start + count <= matrix.inputs) {
            op.x.get(row, start, count, values);
        } else {
            with_type(op.x.type, [&](auto type) {
                decltype(type) gathered[PIECE];
                for (Size i = 0; i < count; ++i) {
                    const Size input = matrix.input(start + i);
                    gathered[i] = input < 0 ? decltype(type)() : op.x.row<decltype(type)>(row)[input];
                }
                convert(gathered, values, count);
            });
        }
        constexpr bool rounded = std::is_integral_v<Input>;
        for (Size at = 0; at < count; at += group) {
            const float unit = Codes::input_unit(values + at, group);
            Floats sum = {};
            for (Size i = at; i < at + group; i += LANES) {
                const Floats inputs = load(values + i) * (rounded ? 1 / unit : 1);
                store(piece.inputs + i, inputs);
                if constexpr (rounded) sum += to_floats(nearest(inputs));
            }
            piece.groups[at / group] = {unit + (rounded ? taint(values + at, group) : 0), sum_lanes(sum) * unit};
        }
    }

    // One tile unpacks codes as it goes. Several share the unpacking, and the prefetching of the next records. Strips
    // past the end repeat the last one, and their results go unused.
    INLINE void multiply_records(const Size* strips, Size piece, const Piece* inputs, Size first, Size rows,
                                 float* totals) const {
        Pass pass;
        pass.runs = matrix.runs(piece), pass.pieces = inputs + piece * op.tokens + first, pass.totals = totals;
        pass.pace = divide_up(matrix.record_bytes, PREFETCHES * PIECE / RUN);
        if (rows > Codes::rows) pass.pace = divide_up(pass.pace, divide_up(rows, Codes::rows));
        for (int i = 0; i < TILE_STRIPS; ++i) {
            const char* record = matrix.record(std::min(strips[i], matrix.strips() - 1), piece);
            pass.factors[i].read(matrix, record);
            pass.codes[i] = record + matrix.codes;
            pass.ahead[i] = uintptr_t(record) + matrix.record_bytes + PREFETCH_BYTES;
        }
        if (Codes::packed && rows <= Codes::rows)
            return with_rows<Codes::rows>(rows, [&](auto count) { multiply<count(), Codes::packed>(pass); });
        Weights unpacked[TILE_STRIPS][PIECE / RUN][run_steps][STRIP_VECTORS];
        for (int i = 0; Codes::packed && i < TILE_STRIPS; ++i) {
            for (Size run = 0; run < pass.runs; ++run) {
                UNROLL
                for (int v = 0; v < STRIP_VECTORS; ++v) {
                    Weights steps[run_steps];
#pragma GCC unroll 32
                    for (int step = 0; step < run_steps; ++step)
                        steps[step] = Codes::weights(pass.codes[i] + run * Codes::run_bytes, step, v);
#pragma GCC unroll 32
                    for (int step = 0; step < run_steps; ++step) unpacked[i][run][step][v] = steps[step];
                }
            }
            pass.codes[i] = reinterpret_cast<const char*>(unpacked[i]);
        }
        for (Size row = 0; row < rows; row += Codes::rows) {
            for (Size at = row; piece == matrix.pieces() - 1 && at < std::min(rows, row + Codes::rows); ++at)
                for (int i = 0; i < TILE_STRIPS; ++i) prefetch(op.out.address(first + at, strips[i] * STRIP));
            with_rows<Codes::rows>(rows - row, [&](auto count) { multiply<count(), false>(pass); });
            pass.pieces += Codes::rows, pass.totals += Codes::rows * STRIPS * STRIP;
            for (uintptr_t& ahead : pass.ahead) ahead += pass.pace * PREFETCHES * PIECE / RUN;
        }
    }

    // Each output takes its groups in order, so its bits do not depend on the tile's shape.
    template <int Count, bool Packed>
    __attribute__((noinline)) static void multiply(const Pass& pass) {
        constexpr Size run_bytes = Packed ? Codes::run_bytes : run_steps * STRIP_VECTORS * sizeof(Weights);
        const auto each = [](auto use) __attribute__((always_inline)) {
            UNROLL
            for (int i = 0; i < Count * VECTORS; ++i) use(i / VECTORS, i % VECTORS);
        };
        Floats totals[Count][VECTORS];
        each([&](int row, int v) { totals[row][v] = load(pass.totals + row * STRIPS * STRIP + v * LANES); });
        for (Size run = 0; run < pass.runs; ++run) {
            UNROLL
            for (int i = 0; i < TILE_STRIPS; ++i) {
                uintptr_t ahead = pass.ahead[i] + run * PREFETCHES * pass.pace;
                UNROLL
                for (int count = 0; count < PREFETCHES; ++count) prefetch(ahead += pass.pace);
            }
            UNROLL
            for (int part = 0; part < RUN / group; ++part) {
                typename Codes::Sum sums[Count][VECTORS] = {};
                UNROLL
                for (int step = part * group_steps; step < (part + 1) * group_steps; ++step) {
                    Weights weights[VECTORS];
                    UNROLL
                    for (int v = 0; v < VECTORS; ++v) {
                        const char* codes = pass.codes[v / STRIP_VECTORS] + run * run_bytes;
                        const int vector = v % STRIP_VECTORS;
                        weights[v] = Packed ? Codes::weights(codes, step, vector)
                                            : read<Weights>(codes + (step * STRIP_VECTORS + vector) * sizeof(Weights));
                    }
                    each([&](int row, int v) __attribute__((always_inline)) {
                        const auto input = Codes::input(pass.pieces[row].inputs + run * RUN + step * Codes::depth);
                        sums[row][v] = Codes::dot(sums[row][v], weights[v], input);
                    });
                }
                const Size index = run * (RUN / group) + part;
                each([&](int row, int v) __attribute__((always_inline)) {
                    const auto [unit, sum] = pass.pieces[row].groups[index];
                    const auto [scale, offset] = pass.factors[v / STRIP_VECTORS].groups[index][v % STRIP_VECTORS];
                    Floats& total = totals[row][v];
                    if constexpr (std::is_integral_v<Input>) total = fma(offset, splat(sum), total);
                    total = fma(to_floats(Codes::total(sums[row][v])) * scale, splat(unit), total);
                });
            }
        }
        each([&](int row, int v) { store(pass.totals + row * STRIPS * STRIP + v * LANES, totals[row][v]); });
    }

    INLINE void finish(Size row, Size start, const float* totals) const {
        const Size count = std::min(STRIP, matrix.outputs - start);
        for (Size i = 0; i < count; i += LANES) {
            Floats result = load(totals + i);
            if (op.bias) result += load(op.bias + start + i, count - i);
            with_type(op.out.type, [&](auto t) { store(op.out.row<decltype(t)>(row) + start + i, result, count - i); });
        }
    }
};

template <class Use>
INLINE void with_product(const GroupedLinear& op, Use use) {
    with_codes(op.matrix.kind, [&](auto codes) { use(GroupedProduct<decltype(codes)>(op)); });
}

// Reads outputs' weights back, for an embedding.
struct GroupedUnpack {
    GroupedMatrix matrix;
    Lookup lookup;

    Scratch scratch() const { return {0, matrix.inputs * Size(sizeof(float))}; }

    void run(Worker& worker) const {
        lookup.run(worker, matrix.outputs, matrix.inputs, [&](Size id, float* values) {
            with_codes(matrix.kind, [&](auto codes) { unpack<decltype(codes)>(id, values); });
        });
    }

    template <class Codes>
    void unpack(Size id, float* values) const {
        const int v = id % STRIP / LANES, lane = id % LANES;
        for (Size piece = 0; piece < matrix.pieces(); ++piece) {
            const char* record = matrix.record(id / STRIP, piece);
            Factors<Codes::group> factors;
            factors.read(matrix, record);
            for (Size i = 0; i < matrix.runs(piece) * RUN; ++i) {
                const char* run = record + matrix.codes + i / RUN * Codes::run_bytes;
                const auto codes = Codes::weights(run, i % RUN / Codes::depth, v);
                float code;
                if constexpr (Codes::depth == 1) code = codes[lane] * Codes::input_unit(nullptr, 0);
                else code = codes[lane] >> i % 4 * 8 & 0xff;
                const auto [scale, offset] = factors.groups[i / Codes::group][v];
                const Size input = matrix.input(piece * PIECE + i);
                if (input >= 0) values[input] = std::fma(code, scale[lane], offset[lane]);
            }
        }
    }
};
