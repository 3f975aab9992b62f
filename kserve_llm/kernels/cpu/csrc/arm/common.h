// What the two Arm libraries share: NEON, with the dot product of bytes.
#pragma once

#include <arm_neon.h>

constexpr int LANES = 4;
constexpr int REGISTER_SUMS = 24;  // vectors of sums that fit in the registers beside their operands
constexpr int PASS_STEPS = 128;    // steps whose weights stay in the first-level cache

#include "../types.h"

INLINE Floats splat(float value) { return vdupq_n_f32(value); }
INLINE Ints splat(int32_t value) { return vdupq_n_s32(value); }
INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats max(Floats a, Floats b) { return vmaxq_f32(a, b); }
INLINE Ints nearest(Floats a) { return vcvtnq_s32_f32(a); }
INLINE Floats load(const BFloat* from) { return Floats(vshll_n_u16(read<uint16x4_t>(from), 16)); }
INLINE Floats load(const Half* from) { return vcvt_f32_f16(read<float16x4_t>(from)); }
INLINE void store(Half* to, Floats a) { write(to, vcvt_f16_f32(a)); }

// No register is as small as a vector of bytes, so the compiler would convert them one at a time.
INLINE Vector<int16_t> load_shorts(const int8_t* from) {
    return vget_low_s16(vmovl_s8(int8x8_t(vdup_n_s32(read<int32_t>(from)))));
}
INLINE Floats load(const int8_t* from) { return vcvtq_f32_s32(vmovl_s16(load_shorts(from))); }
INLINE void store(int8_t* to, Floats a) {
    const int16x4_t shorts = vmovn_s32(nearest(a));
    write(to, int32x2_t(vmovn_s16(vcombine_s16(shorts, shorts)))[0]);
}

// Every lane of `input` is the same, and the instruction can read just one. The intrinsics would spend an instruction
// on filling the others.
INLINE Ints dot_bytes(Ints sum, Ints weights, Ints input) {
    asm("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sum) : "w"(weights), "w"(input[0]));
    return sum;
}

#include "../int8.h"

// Both operands are signed here, so weights have no zero point.
struct SignedBytes : ByteFormat {
    using Stored = int8_t;
    static constexpr Size rows = 6;

    static float input_unit(const float* inputs, Size count) { return unit_for(largest(inputs, count)); }
    static INLINE Ints weights(const Stored* strip, int vector) { return read<Ints>(strip + vector * LANES * depth); }
    static INLINE Ints dot(Ints sum, Ints weights, Ints input) { return dot_bytes(sum, weights, input); }
};

// Codes of fewer than 8 bits are the same as signed bytes. I8MM's matrix instruction is not used for them: codes and
// sums would have to be reordered for every group, which takes about as many instructions as it saves.
template <int Bits>
struct CodeProduct {
    using Sum = Ints;
    static constexpr Size rows = 4;

    static float input_unit(const float* inputs, Size count) { return SignedBytes::input_unit(inputs, count); }
    static INLINE Ints dot(Ints sum, Ints codes, Ints input) { return dot_bytes(sum, codes, input); }
    static INLINE Ints total(Ints sum) { return sum; }
};
