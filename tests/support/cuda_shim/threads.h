// What a CUDA kernel needs to run unchanged on the CPU, for one-dimensional grids.
//
// Blocks run in turn. Each thread is a fiber, which yields at barriers and shuffles. Warps run
// from one barrier to the next in a seeded order, so that a missing barrier changes the result.
// It does not model the GPU's memory ordering, and is not thread-safe.
#pragma once
#include <math.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <functional>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#define __global__
#define __device__
#define __launch_bounds__(threads)
#define __shared__ static
#define __syncthreads() shim::yield(__LINE__)

static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;

namespace shim {

constexpr unsigned WARP_SIZE = 32, MOST_THREADS = 1024;
constexpr int FINISHED = 0, SHUFFLING = -1;  // otherwise a thread waits at a barrier's line

struct Thread {
    ucontext_t context;
    int waits_at;
    double offered, received;
    unsigned distance;
    char stack[1 << 15];
};

static Thread threads[MOST_THREADS];
static ucontext_t dispatcher;
static std::function<void()> kernel_call;
static std::minstd_rand engine;

static void yield(int place) {
    Thread& self = threads[threadIdx.x];
    self.waits_at = place;
    swapcontext(&self.context, &dispatcher);
}

static std::vector<unsigned> shuffled(unsigned count) {
    std::vector<unsigned> order(count);
    std::iota(order.begin(), order.end(), 0u);
    std::shuffle(order.begin(), order.end(), engine);
    return order;
}

static bool agree(const Thread* group, unsigned count) {
    auto is_alike = [&](const Thread& thread) { return thread.waits_at == group->waits_at; };
    return std::all_of(group, group + count, is_alike);
}

// Up to the next barrier. False if its threads part ways.
static bool run_warp(unsigned first) {
    Thread* warp = threads + first;
    while (true) {
        for (unsigned lane : shuffled(WARP_SIZE)) {
            threadIdx.x = first + lane;
            swapcontext(&dispatcher, &warp[lane].context);
        }
        if (!agree(warp, WARP_SIZE)) return false;
        if (warp->waits_at != SHUFFLING) return true;
        for (unsigned lane = 0; lane < WARP_SIZE; lane++) {
            unsigned source = lane + warp[lane].distance;
            warp[lane].received = warp[source < WARP_SIZE ? source : lane].offered;
        }
    }
}

static bool run_block() {
    for (Thread* thread = threads; thread < threads + blockDim.x; thread++) {
        getcontext(&thread->context);
        thread->context.uc_stack = {thread->stack, 0, sizeof thread->stack};
        makecontext(&thread->context, [] { kernel_call(), yield(FINISHED); }, 0);
    }
    do {
        for (unsigned warp : shuffled(blockDim.x / WARP_SIZE))
            if (!run_warp(warp * WARP_SIZE)) return false;
        if (!agree(threads, blockDim.x)) return false;
    } while (threads->waits_at != FINISHED);
    return true;
}

// As NumPy spells it, with a star for a pointer.
template <class T> std::string type_name() {
    if constexpr (std::is_pointer_v<T>) {
        return "*" + type_name<std::remove_pointer_t<T>>();
    } else {
        const char* kind = std::is_floating_point_v<T> ? "f" : std::is_signed_v<T> ? "i" : "u";
        return kind + std::to_string(sizeof(T)) + " ";
    }
}

template <class... Types> std::string parameters(void (*)(Types...)) {
    return (type_name<Types>() + ...);
}

// `cells` has eight bytes for each argument.
template <class... Types>
bool launch(void (*kernel)(Types...), unsigned grid, unsigned block, char* cells, unsigned seed) {
    char* cell = cells - 8;
    std::tuple<Types...> arguments{*reinterpret_cast<Types*>(cell += 8)...};
    kernel_call = [=] { std::apply(kernel, arguments); };
    gridDim.x = grid, blockDim.x = block, engine.seed(seed + 1);
    for (unsigned number : shuffled(grid)) {
        blockIdx.x = number;
        if (!run_block()) return false;
    }
    return true;
}

}  // namespace shim

static double __longlong_as_double(long long bits) {
    double value;
    std::memcpy(&value, &bits, sizeof value);
    return value;
}

// Python points these at SciPy's.
#define FROM_SCIPY(name, scipy_name)                  \
    extern "C" { double (*scipy_##scipy_name)(double, int); } \
    static double name(double x) { return scipy_##scipy_name(x, 0); }
FROM_SCIPY(erfcx, erfcx)
FROM_SCIPY(erfinv, erfinv)
FROM_SCIPY(erfcinv, erfcinv)
FROM_SCIPY(normcdf, ndtr)
FROM_SCIPY(normcdfinv, ndtri)

// Of whole warps only.
static double __shfl_down_sync(unsigned mask, double value, unsigned distance) {
    shim::Thread& self = shim::threads[threadIdx.x];
    self.offered = value, self.distance = distance;
    shim::yield(mask == 0xffffffffu ? shim::SHUFFLING : -2 - int(threadIdx.x));
    return self.received;
}

#define EXPORT(kernel)                                                                       \
    extern "C" const char* parameters_of_##kernel() {                                        \
        static const std::string text = shim::parameters(kernel);                            \
        return text.c_str();                                                                 \
    }                                                                                        \
    extern "C" int launch_##kernel(unsigned grid, unsigned block, char* cells, unsigned seed) { \
        return shim::launch(kernel, grid, block, cells, seed);                               \
    }
