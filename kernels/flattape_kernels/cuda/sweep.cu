// The reverse sweep as a segmented reduction. cpu/levels.py makes the tables and describes them.
// Each adjoint has one writer, and a sum's order never depends on the grid, so results repeat.
// The type Index, of 32 or 64 bits, is declared above this text.

typedef long long Count;

const int WARP = 32;

struct Segments {
    const Index* table;  // pairs: a node, and where its uses begin
    const Index* uses;   // pairs: a consumer and an edge
    const double* partial;
    double* adjoints;

    __device__ double& target(Count use_list) const { return adjoints[table[2 * use_list]]; }

    // Adds to `total` every `stride`th term of a use_list, from term `offset` on.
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

// The sum is in the warp's first thread.
__device__ double across_warp(double value) {
    for (int distance = WARP / 2; distance; distance >>= 1)
        value += __shfl_down_sync(0xffffffffu, value, distance);
    return value;
}

// The sum is in the block's first thread.
__device__ double across_block(double value) {
    __shared__ double by_warp[BLOCK / WARP];
    value = across_warp(value);
    if (threadIdx.x % WARP == 0) by_warp[threadIdx.x / WARP] = value;
    __syncthreads();  // all sums are written
    if (threadIdx.x == 0)
        for (int warp = 1; warp < BLOCK / WARP; warp++) value += by_warp[warp];
    __syncthreads();  // and read, before the next use_list's replace them
    return value;
}

// Several levels need a grid of one block, since a barrier holds no other.
extern "C" __global__ void __launch_bounds__(BLOCK) sweep_levels(
    Count first_level, Count stop_level, const Index* bounds, const Index* table,
    const Index* uses, const double* partial, double* adjoints
) {
    const Segments use_lists = {table, uses, partial, adjoints};
    const Count thread = (Count)blockIdx.x * BLOCK + threadIdx.x;
    const Count n_threads = (Count)gridDim.x * BLOCK;
    for (Count level = first_level; level < stop_level; level++) {
        const Index* tier = bounds + 3 * level;
        for (Count s = tier[0] + thread; s < tier[1]; s += n_threads)
            use_lists.target(s) = use_lists.share(s, 0, 1, use_lists.target(s));
        for (Count s = tier[1] + thread / WARP; s < tier[2]; s += n_threads / WARP) {
            const double total = across_warp(use_lists.share(s, threadIdx.x % WARP, WARP, 0.0));
            if (threadIdx.x % WARP == 0) use_lists.target(s) += total;
        }
        for (Count s = (Count)tier[2] + blockIdx.x; s < tier[3]; s += gridDim.x) {
            const double total = across_block(use_lists.share(s, threadIdx.x, BLOCK, 0.0));
            if (threadIdx.x == 0) use_lists.target(s) += total;
        }
        __syncthreads();  // the next level reads these adjoints
    }
}

// adjoints[nodes] += terms, where no node repeats.
extern "C" __global__ void __launch_bounds__(BLOCK) add_terms(
    Count count, const Count* nodes, const double* terms, double* adjoints
) {
    const Count i = (Count)blockIdx.x * BLOCK + threadIdx.x;
    if (i < count) adjoints[nodes[i]] += terms[i];
}
