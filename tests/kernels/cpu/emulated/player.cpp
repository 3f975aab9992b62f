// Calls a kernel library for tests/kernels/cpu/emulator.py. The argument is the descriptor of the memory that they share.
// A request is four words: 0 and the arguments of `packed_bytes`, or 1 and those of `run_tape`. A reply is a line.
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

extern "C" long packed_bytes(long format, long outputs, long inputs);
extern "C" const char* run_tape(const long* tape, long words, int threads);

int main(int, char** arguments) {
    const int file = atoi(arguments[1]);
    setlinebuf(stdout);
    printf("%ld\n", long(mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)));
    for (long words[4]; fread(words, sizeof words, 1, stdin);) {
        if (words[0] == 0) printf("%ld\n", packed_bytes(words[1], words[2], words[3]));
        else puts(run_tape(reinterpret_cast<const long*>(words[1]), words[2], words[3]) ?: "");
    }
}
