// What the int8 formats share. x86's instructions multiply unsigned by signed bytes, so weights have 128 added.
//
// Weights have one unit for each column, and inputs one for each group of a row. Models have a few features that are
// far larger than the rest, which would set those units. So each whole group, of weights and of inputs alike, is
// first rotated by a Hadamard transform: products stay the same, and a large value is spread over its group.
#pragma once

#include "tile.h"

struct ByteFormat : LaneFormat<uint8_t, int8_t, Ints> {
    static constexpr Size group = 64, zero_point = 128;

    static float unit_for(float largest) { return std::max(largest, 1e-30f) / 127; }
    static float weight_unit(const float* column, Size count) { return unit_for(largest(column, count)); }

    static void rotate(float* values, Size count, bool back = false) {
        constexpr int vectors = group / LANES;
        for (; count >= group; values += group, count -= group) {
            Floats a[vectors];
            UNROLL
            for (int v = 0; v < vectors; ++v) {
                a[v] = load(values + v * LANES) * (back ? splat(1.f) : signs(v));
                UNROLL
                for (int distance = 1; distance < LANES; distance *= 2)
                    a[v] = fma(a[v], lane_numbers() & distance ? splat(-1.f) : splat(1.f), swap_lanes(a[v], distance));
            }
            UNROLL
            for (int distance = 1; distance < vectors; distance *= 2) {
                UNROLL
                for (int v = 0; v < vectors; ++v) {
                    if (v & distance) continue;
                    const Floats difference = a[v] - a[v + distance];
                    a[v] += a[v + distance];
                    a[v + distance] = difference;
                }
            }
            UNROLL
            for (int v = 0; v < vectors; ++v) store(values + v * LANES, a[v] * (back ? signs(v) / 8 : splat(.125f)));
        }
    }

private:
    // Arbitrary signs, without which the transform would gather a group's mean into one large value.
    static INLINE Floats signs(int vector) {
        const auto bits = int32_t(0x9e3779b97f4a7c15 >> vector * LANES & 0xffff);
        return splat(bits) >> lane_numbers() & 1 ? splat(-1.f) : splat(1.f);
    }
};
