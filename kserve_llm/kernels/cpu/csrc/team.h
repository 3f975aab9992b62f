// How threads share a tape's work.
//
// A phase is a number of items. Each thread starts on a contiguous share, so that it reads memory in one stream, and
// then helps with the others' shares. A phase ends when its items are done, not when every thread has arrived: a
// thread that the system has paused holds up the rest only if it is inside an item.
//
// Every atomic is sequentially consistent, as Arm needs: `done` carries one phase's results to the next, and of a
// thread that goes to sleep and one that finishes, at least one sees the other.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>

#include "processor.h"

// The phase in the high half, and the items taken from one thread's share in the low half.
struct alignas(2 * CACHE_LINE) Cursor : std::atomic<uint64_t> {};

struct Team {
    Cursor* cursors;
    char* scratch;
    std::atomic<const char*> fault{nullptr};
    alignas(2 * CACHE_LINE) std::atomic<uint32_t> done{0};  // items of all phases
    std::atomic<uint32_t> sleepers{0};
};

// Bytes that an operation needs: once, and for each thread.
struct Scratch {
    Size shared = 0, own = 0;
};

class Worker {
public:
    char* const shared;
    char* const own;

    Worker(Team& team, int index, int threads, char* own)
        : shared(team.scratch), own(own), team(team), index(index), threads(threads) {}

    // Every thread must make the same calls with the same counts. Returns when all items are done.
    template <class Run>
    void share(Size items, Run run) {
        if (items == 0) return;
        ++phase;
        goal += items;
        for (int turn = 0; turn < threads && !reached(team.done); ++turn) {
            const int owner = (index + turn) % threads;
            const Size first = divide_up(items * owner, threads),
                       count = divide_up(items * (owner + 1), threads) - first;
            uint32_t finished = 0;
            for (Size taken; (taken = take(team.cursors[owner], count)) >= 0; ++finished) run(first + taken);
            if (finished && (team.done += finished) == goal && team.sleepers) futex(FUTEX_WAKE_PRIVATE, INT32_MAX);
        }
        wait();
    }

    // For an index that only the data reveals to be wrong. The caller skips the work, and the tape goes on.
    void fail(const char* reason) { team.fault = reason; }

private:
    Team& team;
    const int index, threads;
    uint64_t phase = 0;
    uint32_t goal = 0;

    bool reached(uint32_t done) const { return int32_t(done - goal) >= 0; }
    void futex(int operation, uint32_t value) { syscall(SYS_futex, &team.done, operation, value, nullptr, nullptr, 0); }

    Size take(Cursor& cursor, Size count) {
        for (uint64_t seen = cursor;;) {
            const uint64_t next = std::max(seen, phase << 32);
            if (next >= (phase << 32) + count) return -1;
            if (cursor.compare_exchange_weak(seen, next + 1)) return uint32_t(next);
        }
    }

    // A long wait means that the last item's thread has lost its core. Sleeping frees this one for it.
    void wait() {
        using Clock = std::chrono::steady_clock;
        if (reached(team.done)) return;
        for (const auto limit = Clock::now() + std::chrono::microseconds(100); Clock::now() < limit; relax())
            if (reached(team.done)) return;
        ++team.sleepers;
        for (uint32_t done; !reached(done = team.done);) futex(FUTEX_WAIT_PRIVATE, done);
        --team.sleepers;
    }
};
