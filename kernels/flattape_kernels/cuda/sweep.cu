// Sweeps in reverse by summing each node's use list. cpu/levels.py makes and describes the tables.
// Each adjoint has one writer, and a sum's order never depends on the grid, so results repeat.
// The type Index, of 32 or 64 bits, is declared above this text.

typedef long long Count;

const int WARP = 32;

struct UseLists {
    const Index* table;  // pairs: a node, and where its uses begin
    const Index* uses;   // pairs: a consumer and an edge
    const double* partial;
    double* adjoints;

    __device__ double& target(Count use_list) const { return adjoints[table[2 * use_list]]; }

    // Adds to `total` every `stride`th term of a use list, from term `offset` on.
    __device__ double share(Count use_list, int offset, int stride, double total) const {
        const Count stop = table[2 * use_list + 3];
        for (Count use = (Count)table[2 * use_list + 1] + offset; use < stop; use += stride) {
            const Index edge = uses[2 * use + 1];
            const double adjoint = adjoints[uses[2 * use]];
            const double factor = edge < 0 ? 1.0 : partial[edge];
            if (adjoint != 0.0 && factor != 0.0) total += factor * adjoint;  // zero wins
        }
        return total;
    }
};

// Sums a value over a warp. Only its first thread gets the sum.
__device__ double across_warp(double value) {
    for (int distance = WARP / 2; distance; distance >>= 1)
        value += __shfl_down_sync(0xffffffffu, value, distance);
    return value;
}

// Sums a value over a thread block. Only its first thread gets the sum.
__device__ double across_thread_block(double value) {
    __shared__ double by_warp[THREAD_BLOCK / WARP];
    value = across_warp(value);
    if (threadIdx.x % WARP == 0) by_warp[threadIdx.x / WARP] = value;
    __syncthreads();  // all sums are written
    if (threadIdx.x == 0)
        for (int warp = 1; warp < THREAD_BLOCK / WARP; warp++) value += by_warp[warp];
    __syncthreads();  // and read, before the next use list's replace them
    return value;
}

// Completes the adjoints of some levels. Several levels need a grid of one thread block, since a
// barrier holds no other.
extern "C" __global__ void __launch_bounds__(THREAD_BLOCK) sweep_levels(
    Count first_level, Count stop_level, const Index* bounds, const Index* table,
    const Index* uses, const double* partial, double* adjoints
) {
    const UseLists use_lists = {table, uses, partial, adjoints};
    const Count thread = (Count)blockIdx.x * THREAD_BLOCK + threadIdx.x;
    const Count n_threads = (Count)gridDim.x * THREAD_BLOCK;
    for (Count level = first_level; level < stop_level; level++) {
        const Index* tier = bounds + 3 * level;
        for (Count i = tier[0] + thread; i < tier[1]; i += n_threads)
            use_lists.target(i) = use_lists.share(i, 0, 1, use_lists.target(i));
        for (Count i = tier[1] + thread / WARP; i < tier[2]; i += n_threads / WARP) {
            const double total = across_warp(use_lists.share(i, threadIdx.x % WARP, WARP, 0.0));
            if (threadIdx.x % WARP == 0) use_lists.target(i) += total;
        }
        for (Count i = (Count)tier[2] + blockIdx.x; i < tier[3]; i += gridDim.x) {
            const double total = across_thread_block(use_lists.share(i, threadIdx.x, THREAD_BLOCK, 0.0));
            if (threadIdx.x == 0) use_lists.target(i) += total;
        }
        __syncthreads();  // the next level reads these adjoints
    }
}

// Does adjoints[nodes] += terms, where no node repeats.
extern "C" __global__ void __launch_bounds__(THREAD_BLOCK) add_terms(
    Count count, const Count* nodes, const double* terms, double* adjoints
) {
    const Count i = (Count)blockIdx.x * THREAD_BLOCK + threadIdx.x;
    if (i < count) adjoints[nodes[i]] += terms[i];
}
