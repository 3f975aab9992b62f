// What differs between x86 and Arm, apart from vectors.
#pragma once

#include "types.h"

// `prefetch` takes a number, since the address may lie past the end of a buffer. It is assembly because GCC drops
// calls to a function that holds nothing but __builtin_prefetch.
// `relax` is one turn of a spinning wait.
// `FLOAT_MODES` rounds to nearest, traps nothing, and takes denormals, which are slow on some processors, as zero.

#if defined(__x86_64__)
#include <immintrin.h>

// To the second-level cache, which keeps more reads in flight than the first.
INLINE void prefetch(uintptr_t address) { asm volatile("prefetcht1 %a0" : : "p"(address)); }
INLINE void relax() { _mm_pause(); }

constexpr unsigned FLOAT_MODES = _MM_MASK_MASK | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON;
INLINE unsigned float_modes() { return _mm_getcsr(); }
INLINE void set_float_modes(unsigned modes) { _mm_setcsr(modes); }

#elif defined(__aarch64__)

INLINE void prefetch(uintptr_t address) { asm volatile("prfm pldl1keep, [%0]" : : "r"(address)); }
INLINE void relax() { asm volatile("isb"); }  // `yield` does not wait on a core that has one thread

constexpr uint64_t FLOAT_MODES = 1 << 24;
INLINE uint64_t float_modes() {
    uint64_t modes;
    asm volatile("mrs %0, fpcr" : "=r"(modes));
    return modes;
}
INLINE void set_float_modes(uint64_t modes) { asm volatile("msr fpcr, %0" : : "r"(modes) : "memory"); }

#endif
