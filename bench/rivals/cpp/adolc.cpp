// ADOL-C. A fresh tape keeps its values, so that the reverse sweep needs no forward one.
#include <adolc/adouble.h>
#include <adolc/interfaces.h>
#include <adolc/taping.h>

#include <algorithm>

#include "functions.hpp"

using Doubles = std::vector<double>;

constexpr short TAG = 1;
constexpr unsigned ROOM = 1 << 25;  // entries of each buffer; only those that are used are resident

// Nonzero if any of the tape went to disk.
template <class Body>
static int trace(const double* at, long n, double* values, long m, int keep, Body body) {
  trace_on(TAG, keep, ROOM, ROOM, ROOM, ROOM, 1);  // the 1: there are no files to delete
  {
    std::vector<adouble> x(n), y(m);
    for (long i = 0; i < n; ++i) x[i] <<= at[i];
    body(x.data(), y.data());
    for (long i = 0; i < m; ++i) y[i] >>= values[i];
  }
  trace_off();
  size_t stats[STAT_SIZE];
  tapestats(TAG, stats);
  return stats[OP_FILE_ACCESS] || stats[LOC_FILE_ACCESS] || stats[VAL_FILE_ACCESS] ||
         stats[TAY_STACK_SIZE] >= ROOM;
}

static int trace_whole(const Call& call, int keep) {
  return trace(call.x, call.n, call.value, 1, keep,
               [&](adouble* x, adouble* y) { *y = bench::evaluate(call, x); });
}

static void sweep_whole(const Call& call) {
  double seed = 1.0;
  fos_reverse(TAG, 1, call.n, &seed, call.derivative);
}

// Both rows of the blocks of a batch, in one vector sweep.
struct Blocks {
  const Call& call;
  Doubles at, seeds, rows;

  Blocks(const Call& call, long width)
      : call(call), at(width * call.batch), seeds(4 * call.batch), rows(2 * at.size()) {
    for (long i = 0; i < call.batch; ++i) seeds[2 * i] = seeds[2 * (call.batch + i) + 1] = 1.0;
  }

  void gather_with_features(long first) {
    bench::gather(call, first, at.data());
    std::copy_n(call.data(1) + 2 * first, 2 * call.batch, &at[15 * call.batch]);
  }

  void sweep(long first) {
    double *u[] = {&seeds[0], &seeds[2 * call.batch]}, *z[] = {&rows[0], &rows[at.size()]};
    fov_reverse(TAG, 2 * call.batch, at.size(), 2, u, z);
    for (long k = 0; k < 2; ++k) bench::scatter(call, first, k, z[k]);
  }
};

EXPORT int retape(const Call& call) {
  int spilled = 0;
  if (call.kind != BUNDLE_ADJUSTMENT) {
    spilled = trace_whole(call, 1);
    sweep_whole(call);
    return spilled;
  }
  Blocks blocks(call, 15);
  for (long first = 0; first < call.sizes[0]; first += call.batch) {
    bench::gather(call, first, blocks.at.data());
    auto body = [&](adouble* x, adouble* y) {
      for (long i = 0; i < call.batch; ++i)
        bench::reproject(x + 15 * i, call.data(1) + 2 * (first + i), y + 2 * i);
    };
    double* values = call.value + 2 * first;
    spilled |= trace(blocks.at.data(), blocks.at.size(), values, 2 * call.batch, 1, body);
    blocks.sweep(first);
  }
  return spilled;
}

EXPORT int record(const Call& call) {
  if (call.kind != BUNDLE_ADJUSTMENT) return trace_whole(call, 0);
  Blocks blocks(call, 17);
  blocks.gather_with_features(0);
  auto body = [&](adouble* x, adouble* y) {
    for (long i = 0; i < call.batch; ++i)
      bench::reproject(x + 15 * i, x + 15 * call.batch + 2 * i, y + 2 * i);
  };
  return trace(blocks.at.data(), blocks.at.size(), call.value, 2 * call.batch, 0, body);
}

EXPORT int replay(const Call& call) {
  if (call.kind != BUNDLE_ADJUSTMENT) {
    zos_forward(TAG, 1, call.n, 1, call.x, call.value);
    sweep_whole(call);
    return 0;
  }
  Blocks blocks(call, 17);
  for (long first = 0; first < call.sizes[0]; first += call.batch) {
    blocks.gather_with_features(first);
    zos_forward(TAG, 2 * call.batch, blocks.at.size(), 1, blocks.at.data(), call.value + 2 * first);
    blocks.sweep(first);
  }
  return 0;
}
