// Stan Math. Its arena is recovered after each gradient, and never freed.
#include <stan/math/rev/core.hpp>
#include <stan/math/rev/fun/cos.hpp>
#include <stan/math/rev/fun/exp.hpp>
#include <stan/math/rev/fun/log.hpp>
#include <stan/math/rev/fun/sin.hpp>
#include <stan/math/rev/fun/sqrt.hpp>
#include <stan/math/rev/fun/tanh.hpp>

#include "functions.hpp"

using stan::math::var;

static void blocks(const Call& call) {
  std::vector<double> rows(15 * call.batch);
  std::vector<var> x(rows.size()), y(2 * call.batch);
  for (long first = 0; first < call.sizes[0]; first += call.batch) {
    bench::gather(call, first, rows.data());
    std::copy(rows.begin(), rows.end(), x.begin());
    for (long i = 0; i < call.batch; ++i)
      bench::reproject(&x[15 * i], call.data(1) + 2 * (first + i), &y[2 * i]);
    for (long k = 0; k < 2; ++k) {
      if (k) stan::math::set_zero_all_adjoints();
      for (long i = 0; i < call.batch; ++i) {
        call.value[2 * (first + i) + k] = y[2 * i + k].val();
        y[2 * i + k].adj() = 1.0;
      }
      stan::math::grad();
      for (size_t j = 0; j < x.size(); ++j) rows[j] = x[j].adj();
      bench::scatter(call, first, k, rows.data());
    }
    stan::math::recover_memory();
  }
}

EXPORT int retape(const Call& call) {
  if (call.kind == BUNDLE_ADJUSTMENT) return blocks(call), 0;
  static std::vector<var> x;
  x.assign(call.x, call.x + call.n);
  var y = bench::evaluate(call, x.data());
  y.grad();
  *call.value = y.val();
  for (long i = 0; i < call.n; ++i) call.derivative[i] = x[i].adj();
  stan::math::recover_memory();
  return 0;
}
