// Runs a plan from the tables that tasks.py describes. Their constants, the graph's codes (OP_...)
// and the function `row` are printed above this text.
// Each float has one writer, and a sum's order never depends on the grid, so results repeat.

typedef long long Count;
typedef unsigned Entry;  // no result has 2^32 floats, and dividing 32 bits is far cheaper

// Memory as one lane sees it.
struct Lane {
    const Count* table;
    double* shared;
    double* laned;  // its own first float
    Count n_lanes;
    double* cells;

    __device__ double& operator()(Count place, Entry entry) const {
        const Count mask = (1 << REGION_BITS) - 1;
        Count shift = entry;
        if ((place & mask) == VIEW) {
            const Count* view = table + (place >> REGION_BITS);
            const Entry width = view[0], row = entry / width;
            shift = (entry - row * width) * view[1];
            place = view[2 + (Count)row];
        }
        const Count region = place & mask, offset = place >> REGION_BITS;
        if (region == CELL) return cells[offset];
        return region == LANED ? laned[(offset + shift) * n_lanes] : shared[offset + shift];
    }
};

__device__ double elementwise(int code, double x, double y, double z) {
    if (code == OP_ADD) return x + y;
    if (code == OP_MULTIPLY) return x * y;
    if (code == OP_CHAIN) return row_chain(x, y);
    switch (code) {
        case OP_COPY:
        case OP_STOP:
        case OP_ATTACH: return x;
        case OP_LESS: return x < y;
        case OP_LESS_EQUAL: return x <= y;
        case OP_EQUAL: return x == y;
        case OP_NOT_EQUAL: return x != y;
        case OP_SELECT: return x != 0.0 ? y : z;
        case OP_INDEX: return -y <= x && x < y ? (x < 0.0 ? x + y : x) : -1.0;
        default: return row(code, x, y, z);
    }
}

// A running sum or maximum.
struct Total {
    Count how;
    double value;

    __device__ Total(Count how)
        : how(how), value(how == PEAKING ? -infinity() : how == ADDING ? 0.0 : -0.0) {}

    __device__ void take(double term) {
        value = how == PEAKING ? row_maximum(term, value) : value + term;
    }
};

// Computes an entry of an OVERLAY, TERM_LISTS or FOLD, whose parameters are at `p`.
__device__ double combined(const Lane& at, int code, Count x, const Count* p, Entry entry) {
    Total total(p[0]);
    if (code == OVERLAY) {
        for (const Count* run = p + 2; run < p + 2 + 3 * p[1]; run += 3)
            if (entry >= run[1] && entry < run[1] + run[2]) total.take(at(run[0], entry - run[1]));
    } else if (code == TERM_LISTS) {
        for (Count term = p[1 + (Count)entry]; term < p[2 + (Count)entry]; term++)
            total.take(at(at.table[term], 0));
    } else {
        const Entry width = p[1], m = p[2], row = entry / m;
        for (Count column = entry % m; column < width; column += m)
            total.take(at(x, row * width + column));
    }
    return total.value;
}

__device__ double product(const Lane& at, Count x, Count y, const Count* p, Entry entry) {
    const Entry rows = p[0], inner = p[1], columns = p[2], flags = p[3];
    const Entry j = entry % columns, i = entry / columns % rows, matrix = entry / columns / rows;
    double total = 0.0;
    for (Entry k = 0; k < inner; k++) {
        const Entry left = flags & LEFT_TRANSPOSED ? k * rows + i : i * inner + k;
        const Entry right = flags & RIGHT_TRANSPOSED ? j * inner + k : k * columns + j;
        const double a = at(x, matrix * rows * inner + left);
        const double b = at(y, matrix * inner * columns + right);
        total += flags & ZERO_WINS ? row_chain(a, b) : a * b;
    }
    return total;
}

// Computes an entry of a GATHER, SCATTER, HEADS or ADD_RUNS.
// An index that is out of range has failed a guard, so any result will do.
__device__ double indexed(const Lane& at, int code, Count x, Count y, const Count* p, Entry entry) {
    const Entry width = p[0], row = entry / width, column = entry % width;
    const Count count = p[1];
    if (code == GATHER) {
        const double index = at(y, row);
        return count ? at(x, (index >= 0.0 && index < count ? (Entry)index : 0) * width + column) : 0.0;
    }
    if (code == SCATTER) {
        double total = 0.0;
        for (Count i = 0; i < count; i++)
            if (at(y, i) == row) total += at(x, i * width + column);
        return total;
    }
    auto key = [&](Count position) { return at(y, (Entry)at(p[2], position)); };
    if (code == HEADS) {
        Count low = 0, high = count;
        while (low < high) {
            const Count middle = (low + high) / 2;
            if (key(middle) < row) low = middle + 1;
            else high = middle;
        }
        return low < count && key(low) == row ? 0.0 + at(x, low * width + column) : 0.0;
    }
    // ADD_RUNS: the rows are sorted by index. The first of a run, and each at a multiple of the
    // long stride, takes in the rest of its run at the multiples of the short one, up to the next.
    const Count near = p[3], far = p[4];
    const double own = key(row);
    if (row % far == 0 || key(row - 1) != own) {
        double total = at(x, entry);
        for (Count i = (row / near + 1) * near; i % far && i < count && key(i) == own; i += near)
            total += at(x, i * width + column);
        at(x, entry) = total;
    }
    return 0.0;
}

// Computes an entry of a task that is not elementwise.
__device__ double other(const Lane& at, const Count* task, Entry entry) {
    const int code = task[0];
    const Count x = task[2], y = task[3], *p = at.table + task[4];
    if (code == OVERLAY || code == TERM_LISTS || code == FOLD) return combined(at, code, x, p, entry);
    if (code != PRODUCT && code != MEND) return indexed(at, code, x, y, p, entry);
    if (code == MEND && at(task[1], entry) == at(task[1], entry)) return at(task[1], entry);
    return product(at, x, y, p, entry);
}

// Runs some steps for all lanes. A thread block has `side` lanes, and THREAD_BLOCK / side threads for
// each. `spread` thread blocks have the same lanes. Several steps need a spread of 1, since a
// barrier holds only its own thread block.
extern "C" __global__ void __launch_bounds__(THREAD_BLOCK) run_steps(
    Count first_step, Count stop_step, Count n_lanes, Count side, Count spread, const Count* steps,
    const Count* tasks, const Count* table, double* shared, double* laned
) {
    const Count lane = blockIdx.x / spread * side + threadIdx.x % side, depth = THREAD_BLOCK / side;
    const Count first_entry = blockIdx.x % spread * depth + threadIdx.x / side;
    double cells[N_CELLS];
    cells[0] = 0.0;
    const Lane at = {table, shared, laned + lane, n_lanes, cells};
    for (const Count* step = steps + 2 * first_step; step < steps + 2 * stop_step; step += 2) {
        const Count extent = lane < n_lanes ? step[1] : 0;
        for (Count i = first_entry; i < extent; i += spread * depth)
            for (const Count *t = tasks + 5 * step[0], *end = tasks + 5 * step[2]; t < end; t += 5) {
                const double value =
                    t[0] < 0 ? other(at, t, i) : elementwise(t[0], at(t[2], i), at(t[3], i), at(t[4], i));
                at(t[1], i) = value;
            }
        if (depth > 1) __syncthreads();  // the next step reads these results
    }
}
