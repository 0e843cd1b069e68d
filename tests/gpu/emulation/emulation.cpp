// Runs a grid on one host thread: one block at a time, each of its threads as a fiber.
//
// A thread runs until it must wait, and a released warp runs on before any other starts, so warps drift as far apart as
// their barriers allow. Every other launch takes blocks and threads in reverse. A missing barrier, or a result that
// depends on the order of atomics, therefore shows as a wrong value. The blocks of a cluster take turns, each running
// until the cluster's next barrier.
//
// It is stricter than the hardware: every thread of a block must reach the same __syncthreads, and every lane of a mask
// the same warp function. A launch that breaks these rules or a device limit, or a misaligned access, is an error.
#include <cuda_runtime.h>
#include <sys/mman.h>
#include <time.h>
#include <ucontext.h>

#include <mutex>
#include <string>
#include <vector>

#include "meter.h"

namespace emulation {
namespace {

constexpr int MOST_BLOCK_THREADS = 1024;
constexpr int MOST_BLOCKS = 8, MOST_THREADS = MOST_BLOCKS * MOST_BLOCK_THREADS;  // of a cluster
constexpr size_t MOST_SHARED_BYTES = 99 * 1024;  // the least of any GPU from sm_80 on
constexpr size_t STACK_BYTES = 65 * 1024 + 64;  // no power of two, or all the stacks would share their cache sets

struct Fiber {
    void* registers[5];
    bool started;
};

// It lands only when it is waited for. Until then its target holds NaNs.
struct Copy {
    void* to;
    const void* from;
    int bytes, group;
};

struct Thread {
    Fiber* fiber;
    dim3 index;
    int block;  // in its cluster
    Collective kind;
    unsigned mask;
    int source;
    uint64_t value, result;
    std::vector<Copy> copies;
    int copy_groups;
};

std::mutex launching;
thread_local std::string failure;
Fiber host, fibers[MOST_THREADS], *idle[MOST_THREADS], *running;
Thread threads[MOST_THREADS];
int ready[MOST_THREADS], ready_count, idle_count, fiber_count;
int current, thread_count, block_threads, begun, finished;
unsigned first_block_x;
int cluster_arrivals, running_threads[MOST_BLOCKS];
unsigned waiting_lanes[MOST_THREADS / 32];
int barrier_line, barrier_arrivals, barrier_votes;
alignas(16) char shared[MOST_BLOCKS][MOST_SHARED_BYTES];
size_t shared_bytes;
void (*on_operands)(void**);
bool reversed;
void (*body)(void*);
void* body_context;

void run_threads();

[[noreturn, gnu::noinline]] void jump(Fiber* to) {
    running = to;
    if (to->started) __builtin_longjmp(to->registers, 1);
    static char* stacks = static_cast<char*>(mmap(nullptr, MOST_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE,
                                                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stacks + (to - fibers) * STACK_BYTES, context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, run_threads, 0);
    to->started = true;
    setcontext(&context);
    __builtin_unreachable();
}

// swapcontext would make two system calls for every switch.
[[gnu::noinline]] void switch_to(Fiber* to) {
    if (__builtin_setjmp(running->registers)) return;
#ifdef __x86_64__
    // __builtin_longjmp, which GCC allows only in another function. After that call every return is mispredicted.
    if (to->started) {
        running = to;
        asm volatile("mov (%0), %%rbp; mov 16(%0), %%rsp; jmp *8(%0)" : : "a"(to->registers) : "memory");
    }
#endif
    jump(to);
}

[[noreturn]] void fail(const char* what) {
    failure = std::string(what) + ", in block " + std::to_string(blockIdx.x) + ", thread " + std::to_string(current);
    for (Fiber& fiber : fibers) fiber.started = false;
    idle_count = fiber_count = 0;
    jump(&host);
}

void make_current(int thread) {
    current = thread, threadIdx = threads[thread].index, blockIdx.x = first_block_x + threads[thread].block;
}

Fiber* idle_fiber() { return idle_count ? idle[--idle_count] : &fibers[fiber_count++]; }

void give_way() {
    if (ready_count) {
        make_current(ready[--ready_count]);
        switch_to(threads[current].fiber);
    } else if (begun < thread_count) {
        switch_to(idle_fiber());
    } else if (finished == thread_count) {
        switch_to(&host);
    } else if (cluster_arrivals) {
        fail("some threads never reach a cluster's barrier");
    } else {
        fail(barrier_arrivals ? "some threads never reach a __syncthreads" : "some lanes never reach a warp function");
    }
}

// A fiber's life. Threads that never wait all run on the same one.
void run_threads() {
    for (;;) {
        do {
            make_current(reversed ? thread_count - ++begun : begun++);
            threads[current].fiber = running;
            threads[current].copies.clear(), threads[current].copy_groups = 0;
            ++running_threads[threads[current].block];
            body(body_context);
            --running_threads[threads[current].block];
            ++finished;
        } while (!ready_count && begun < thread_count);
        idle[idle_count++] = running;
        give_way();
    }
}

template <typename Body>
void for_lanes(unsigned mask, Body visit) {
    for (; mask; mask &= mask - 1) visit(__builtin_ctz(mask));
}

void release(int block, int result) {
    for (int i = 0; i < block_threads; ++i) {
        const int thread = block * block_threads + (reversed ? i : block_threads - 1 - i);
        threads[thread].result = result;
        if (thread != current) ready[ready_count++] = thread;
    }
}

const char* broken_limit(const cudaLaunchConfig_t& config, unsigned cluster) {
    const dim3 grid = config.gridDim, block = config.blockDim;
    const uint64_t size = uint64_t(block.x) * block.y * block.z;
    if (!size || size > MOST_BLOCK_THREADS || block.z > 64) return "the block is beyond the device's limits";
    if (!grid.x || !grid.y || !grid.z || grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535)
        return "the grid is beyond the device's limits";
    if (cluster > MOST_BLOCKS || grid.x % cluster) return "the clusters do not fit the device or the grid";
    return config.dynamicSmemBytes > MOST_SHARED_BYTES ? "the shared memory is beyond the device's limits" : nullptr;
}

int64_t thread_nanoseconds() {
    timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

}  // namespace

int lane() { return current & 31; }

uint64_t meet_warp(Collective kind, unsigned mask, uint64_t value, int source) {
    const int first = current & ~31;
    Thread *warp = threads + first, &self = threads[current];
    if (!(mask >> lane() & 1)) fail("a lane is not in its own mask");
    if (kind == SHUFFLE && !(mask >> source & 1)) fail("a shuffle reads a lane outside its mask");
    self.kind = kind, self.mask = mask, self.value = value, self.source = source;
    unsigned& waiting = waiting_lanes[first / 32];
    waiting |= 1u << lane();
    bool complete = (waiting & mask) == mask;
    if (complete) for_lanes(mask, [&](int i) { complete &= warp[i].mask == mask && warp[i].kind == kind; });
    if (!complete) return give_way(), self.result;

    waiting &= ~mask;
    if (kind == MATRICES) {
        void* of_lanes[32];
        for (int i = 0; i < 32; ++i) of_lanes[i] = reinterpret_cast<void*>(warp[i].value);
        on_operands(of_lanes);
    }
    unsigned votes = 0;
    if (kind == BALLOT) for_lanes(mask, [&](int i) { votes |= unsigned(warp[i].value) << i; });
    int least = INT32_MAX;
    if (kind == LEAST) for_lanes(mask, [&](int i) { least = min(least, int(warp[i].value)); });
    for_lanes(mask, [&](int i) {
        warp[i].result = kind == SHUFFLE ? warp[warp[i].source].value : kind == LEAST ? least : votes;
        if (kind == MATCH)
            for_lanes(mask, [&](int j) { warp[i].result |= uint64_t(warp[j].value == warp[i].value) << j; });
        if (first + i != current) ready[ready_count++] = first + i;
    });
    return self.result;
}

void meet_with_operands(void* operands, void (*work)(void**)) {
    on_operands = work;
    meet_warp(MATRICES, ~0u, reinterpret_cast<uint64_t>(operands), 0);
}

char* shared_memory() { return shared[threads[current].block]; }

void* in_block(void* place, unsigned block) {
    const size_t offset = static_cast<char*>(place) - shared_memory();
    if (offset >= shared_bytes) fail("an address in another block is past the shared memory");
    if (block >= MOST_BLOCKS || !running_threads[block]) fail("another block's memory is used while it does not run");
    return shared[block] + offset;
}

void start_copy(void* to, const void* from, int bytes) {
    if ((uintptr_t(to) | uintptr_t(from)) % bytes) fail("misaligned address");
    if (size_t(static_cast<char*>(to) - shared_memory()) + bytes > shared_bytes)
        fail("a copy goes past the shared memory");
    memset(to, 0xff, bytes);
    threads[current].copies.push_back({to, from, bytes, threads[current].copy_groups});
}

void end_copy_group() { ++threads[current].copy_groups; }

void wait_for_copies(int latest) {
    Thread& self = threads[current];
    auto copy = self.copies.begin();
    for (; copy != self.copies.end() && copy->group < self.copy_groups - latest; ++copy)
        copy->from ? memcpy(copy->to, copy->from, copy->bytes) : memset(copy->to, 0, copy->bytes);
    self.copies.erase(self.copies.begin(), copy);
}

int meet_block(int line, bool vote) {
    Thread& self = threads[current];
    if (barrier_arrivals++ && line != barrier_line) fail("threads wait at different __syncthreads");
    barrier_line = line, barrier_votes += vote;
    if (barrier_arrivals < block_threads) return give_way(), self.result;
    release(self.block, barrier_votes);
    barrier_arrivals = barrier_votes = 0;
    return self.result;
}

void meet_cluster() {
    if (++cluster_arrivals < thread_count) return give_way();
    cluster_arrivals = 0;
    // The block that came last runs on, and so gets as far ahead as it can.
    const int own = threads[current].block;
    for (int block = 0; block < thread_count / block_threads; ++block)
        if (block != own) release(block, 0);
    release(own, 0);
}

cudaError_t run(const cudaLaunchConfig_t& config, void (*thread)(void*), void* context) {
    ++launches;
    if (idle_launches) return cudaSuccess;
    const int64_t start = thread_nanoseconds();
    const std::lock_guard lock(launching);
    const unsigned cluster = config.numAttrs ? config.attrs->val.clusterDim.x : 1;
    const char* limit = broken_limit(config, cluster);
    failure = limit ? limit : "";
    gridDim = config.gridDim, blockDim = config.blockDim, body = thread, body_context = context;
    reversed = !reversed, host.started = true, running = &host;
    block_threads = limit ? 0 : blockDim.x * blockDim.y * blockDim.z, thread_count = cluster * block_threads;
    for (unsigned i = 0; i < unsigned(thread_count); ++i) {
        threads[i].index = {i % blockDim.x, i / blockDim.x % blockDim.y, i / blockDim.x / blockDim.y % blockDim.z};
        threads[i].block = i / block_threads;
    }
    const uint64_t blocks = uint64_t(gridDim.x) * gridDim.y * gridDim.z;
    for (uint64_t turn = 0; turn < blocks && failure.empty(); turn += cluster) {
        const uint64_t i = reversed ? blocks - cluster - turn : turn;
        blockIdx = dim3(first_block_x = i % gridDim.x, i / gridDim.x % gridDim.y, i / gridDim.x / gridDim.y);
        begun = finished = ready_count = barrier_arrivals = barrier_votes = cluster_arrivals = 0;
        shared_bytes = config.dynamicSmemBytes;
        for (unsigned block = 0; block < cluster; ++block) memset(shared[block], 0xff, shared_bytes);
        memset(running_threads, 0, sizeof running_threads);
        memset(waiting_lanes, 0, (thread_count + 31) / 32 * sizeof *waiting_lanes);
        give_way();
    }
    const int64_t taken = thread_nanoseconds() - start;
    nanoseconds += taken, own_nanoseconds += taken;
    return failure.empty() ? cudaSuccess : cudaErrorLaunchFailure;
}

// What -fsanitize=alignment calls. A GPU faults where a CPU would only be slow.
extern "C" void __ubsan_handle_type_mismatch_v1_abort(void*, void*) { fail("misaligned address"); }

}  // namespace emulation

const char* cudaGetErrorString(cudaError_t error) {
    if (error == cudaErrorUnsupportedPtxVersion) return "unsupported PTX";
    return error == cudaErrorLaunchFailure ? emulation::failure.c_str() : "no kernel image";
}
