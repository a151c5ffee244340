// CppAD, with its allocator holding on to memory, and no record of comparisons.
#include <cppad/cppad.hpp>

#include "functions.hpp"

using Number = CppAD::AD<double>;
using Doubles = CppAD::vector<double>;

static CppAD::ADFun<double> tape;
static const bool is_held = (CppAD::thread_alloc::hold_memory(true), true);

template <class Body>
static void trace(const Doubles& at, size_t outputs, Body body) {
  CppAD::vector<Number> x(at.size()), y(outputs);
  for (size_t i = 0; i < at.size(); ++i) x[i] = at[i];
  CppAD::Independent(x, 0, false);
  body(x.data(), y.data());
  tape.Dependent(x, y);
  tape.check_for_nan(false);
}

static Doubles inputs(const Call& call) {
  Doubles x(static_cast<size_t>(call.n));
  std::copy_n(call.x, call.n, x.data());
  return x;
}

static void trace_whole(const Call& call, const Doubles& at) {
  trace(at, 1, [&](Number* x, Number* y) { *y = bench::evaluate(call, x); });
}

static void sweep_whole(const Call& call, const Doubles& at) {
  *call.value = tape.Forward(0, at)[0];
  Doubles seed(1);
  seed[0] = 1.0;
  std::copy_n(tape.Reverse(1, seed).data(), call.n, call.derivative);
}

static void sweep_blocks(const Call& call, long first, const Doubles& at) {
  Doubles seeds(static_cast<size_t>(2 * call.batch));
  std::copy_n(tape.Forward(0, at).data(), seeds.size(), call.value + 2 * first);
  for (size_t k = 0; k < 2; ++k) {
    for (size_t i = 0; i < seeds.size(); ++i) seeds[i] = i % 2 == k;
    bench::scatter(call, first, k, tape.Reverse(1, seeds).data());
  }
}

static void gather_with_features(const Call& call, long first, Doubles& at) {
  bench::gather(call, first, at.data());
  std::copy_n(call.data(1) + 2 * first, 2 * call.batch, at.data() + 15 * call.batch);
}

EXPORT int retape(const Call& call) {
  if (call.kind != BUNDLE_ADJUSTMENT) {
    const Doubles at = inputs(call);
    trace_whole(call, at);
    sweep_whole(call, at);
    return 0;
  }
  Doubles at(static_cast<size_t>(15 * call.batch));
  for (long first = 0; first < call.sizes[0]; first += call.batch) {
    bench::gather(call, first, at.data());
    trace(at, 2 * call.batch, [&](Number* x, Number* y) {
      for (long i = 0; i < call.batch; ++i)
        bench::reproject(x + 15 * i, call.data(1) + 2 * (first + i), y + 2 * i);
    });
    sweep_blocks(call, first, at);
  }
  return 0;
}

EXPORT int record(const Call& call) {
  if (call.kind != BUNDLE_ADJUSTMENT) {
    trace_whole(call, inputs(call));
  } else {
    Doubles at(static_cast<size_t>(17 * call.batch));
    gather_with_features(call, 0, at);
    trace(at, 2 * call.batch, [&](Number* x, Number* y) {
      for (long i = 0; i < call.batch; ++i)
        bench::reproject(x + 15 * i, x + 15 * call.batch + 2 * i, y + 2 * i);
    });
  }
  tape.optimize("no_conditional_skip no_compare_op no_print_for_op");
  CppAD::thread_alloc::free_available(0);  // or the optimiser's scratch would count as the tape's
  return 0;
}

EXPORT int replay(const Call& call) {
  if (call.kind != BUNDLE_ADJUSTMENT) return sweep_whole(call, inputs(call)), 0;
  Doubles at(static_cast<size_t>(17 * call.batch));
  for (long first = 0; first < call.sizes[0]; first += call.batch) {
    gather_with_features(call, first, at);
    sweep_blocks(call, first, at);
  }
  return 0;
}
