// The kernels for NEON with the dot product of bytes.
#include "common.h"

using BFloatFormat = FloatFormat<BFloat>;
using Int8Format = SignedBytes;

// A flipped top bit takes 128 from each code, and the sum of the inputs gives it back. That sum is the same for every
// column, so the compiler computes it once for a row.
template <>
struct CodeProduct<8> : CodeProduct<4> {
    struct Sum {
        Ints products, inputs;
    };

    static INLINE Sum dot(Sum sum, Ints codes, Ints input) {
        return {dot_bytes(sum.products, Ints(int8x16_t(codes) ^ INT8_MIN), input),
                vdotq_s32(sum.inputs, vdupq_n_s8(1), int8x16_t(input))};
    }

    static INLINE Ints total(Sum sum) { return sum.products + sum.inputs * 128; }
};

#include "../tape.h"
