// Prints the best read bandwidth in GB/s and multiply rate in GFLOP/s that some threads reach. See limits.py.
#include <omp.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define UNROLL _Pragma("GCC unroll 24")

// The instructions that the kernels use for bfloat16 weights on this processor.
#if defined(__AVX512BF16__) && defined(__AVX512VNNI__)
using Vector = __m512;
constexpr int SUMS = 24, PRODUCTS = 32;
inline Vector multiply_add(Vector sum, Vector a) { return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(a)); }
#elif defined(__AVX2__)
using Vector = __m256i;
constexpr int SUMS = 8, PRODUCTS = 16;
inline Vector multiply_add(Vector sum, Vector a) {
    Vector products;
    asm volatile("vpmaddwd %2, %2, %0; vpaddd %0, %3, %1" : "=&x"(products), "=x"(sum) : "x"(a), "x"(sum));
    return sum;
}
#else
#error "The limits are those of the C++ kernels, which need AVX2."
#endif

constexpr int64_t BYTES = 1 << 30;  // more than any processor's cache
constexpr int SLICES = 8;           // trials read them in turn
constexpr int64_t STEPS = 2'000'000;

// The best of many short trials, since anything else that runs can only slow one down.
template <class Work>
double least_seconds(int threads, int trials, Work work) {
    double least = 1e9;
    for (int trial = 0; trial < trials; ++trial) {
        const double start = omp_get_wtime();
#pragma omp parallel num_threads(threads)
        work(omp_get_thread_num(), trial);
        least = std::min(least, omp_get_wtime() - start);
    }
    return least;
}

template <int Streams>
double read_rate(const char* memory, int threads) {
    const int64_t length =
        BYTES / SLICES / threads / Streams / 64 * 64 - 320;  // so that streams do not share cache sets
    const double seconds = least_seconds(threads, 6 * SLICES, [&](int thread, int trial) {
        const char* start = memory + trial % SLICES * (BYTES / SLICES) + thread * Streams * length;
        for (int64_t at = 0; at < length; at += 64) UNROLL
        for (int stream = 0; stream < Streams; ++stream)
            (void)*reinterpret_cast<const volatile int64_t*>(start + stream * length + at);
    });
    return threads * Streams * length / seconds;
}

double multiply_rate(int threads) {
    const double seconds = least_seconds(threads, 60, [](int, int) {
        Vector sums[SUMS] = {}, operand;
        std::memset(&operand, 0x3c, sizeof operand);
        UNROLL
        for (Vector& sum : sums) asm volatile("" : "+v"(sum));  // or equal sums would be computed once
        for (int64_t step = 0; step < STEPS; ++step) UNROLL
        for (Vector& sum : sums) sum = multiply_add(sum, operand);
        UNROLL
        for (Vector& sum : sums) asm volatile("" : : "v"(sum));
    });
    return 2.0 * threads * STEPS * SUMS * PRODUCTS / seconds;
}

int main(int, char** arguments) {
    const int threads = std::atoi(arguments[1]);
    void* mapped = mmap(nullptr, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) return std::perror("mmap"), 1;
    madvise(mapped, BYTES, MADV_HUGEPAGE);
    const char* memory = static_cast<char*>(std::memset(mapped, 1, BYTES));
    const double bytes =
        std::max({read_rate<1>(memory, threads), read_rate<4>(memory, threads), read_rate<8>(memory, threads)});
    std::printf("%f %f\n", bytes / 1e9, multiply_rate(threads) / 1e9);
}
