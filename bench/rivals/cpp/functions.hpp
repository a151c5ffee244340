// The ten functions, line for line as in Python, for any number type T. Data stays double.
#pragma once

#include <cmath>
#include <numeric>
#include <vector>

#define EXPORT extern "C" __attribute__((visibility("default")))

// The mirror of Call in cpp_tapes.py. `sizes` has the arguments' shapes and integers, in order.
struct Call {
  long kind, n, batch;
  const double* x;
  const void* arrays[2];
  long sizes[6];
  double *value, *derivative;

  const double* data(int i) const { return static_cast<const double*>(arrays[i]); }
};

// In the order of problems.NAMES.
enum Kind { ROSENBROCK, GARCH, LOGISTIC, LENNARD_JONES, ADVECTION, PREDATOR_PREY,
            GAUSSIAN_MIXTURE, BUNDLE_ADJUSTMENT, LSTM, DETERMINANT };

namespace bench {

using std::cos, std::exp, std::log, std::sin, std::sqrt, std::tanh, std::vector;

template <class T>
T rosenbrock(const T* x, long n) {
  T s = 0.0;
  for (long i = 0; i < n - 1; ++i) {
    T a = x[i + 1] - x[i] * x[i], b = 1.0 - x[i];
    s += 100.0 * a * a + b * b;
  }
  return s;
}

template <class T>
T garch(const T* p, const double* r, long n) {
  T h = 1.0, ll = 0.0;
  for (long t = 1; t < n; ++t) {
    h = p[0] + p[1] * r[t - 1] * r[t - 1] + p[2] * h;
    T e = r[t] - p[3];
    ll += -0.5 * (log(h) + e * e / h);
  }
  return ll;
}

template <class T>
T logistic(const T* w, const double* features, const double* labels, long n, long d) {
  T ll = 0.0;
  for (long i = 0; i < n; ++i) {
    T z = 0.0;
    for (long j = 0; j < d; ++j) z += features[i * d + j] * w[j];
    ll += labels[i] * z - log(1.0 + exp(z));
  }
  return ll;
}

template <class T>
T lennard_jones(const T* x, long n) {
  T energy = 0.0;
  for (long i = 0; i < n; ++i)
    for (long j = i + 1; j < n; ++j) {
      T dx = x[3 * i] - x[3 * j], dy = x[3 * i + 1] - x[3 * j + 1];
      T dz = x[3 * i + 2] - x[3 * j + 2];
      T q = 1.0 / (dx * dx + dy * dy + dz * dz);
      T q3 = q * q * q;
      energy += 4.0 * (q3 * q3 - q3);
    }
  return energy;
}

template <class T>
T advection(const T* q0, long n, long steps) {
  const double c = 0.125;
  vector<T> q(q0, q0 + n), flux(n - 1);
  for (long step = 0; step < steps; ++step) {
    for (long i = 0; i < n - 1; ++i) flux[i] = 0.5 * c * (q[i] + q[i + 1] + c * (q[i] - q[i + 1]));
    for (long i = 1; i < n - 1; ++i) q[i] += flux[i - 1] - flux[i];
    q[0] = q[n - 2];
    q[n - 1] = q[1];
  }
  T s = 0.0;
  for (long i = 0; i < n; ++i) s += q[i] * q[i];
  return s;
}

template <class T>
void rates(const T* p, const T& u, const T& v, T& du, T& dv) {
  du = p[0] * u - p[1] * u * v;
  dv = p[2] * u * v - p[3] * v;
}

template <class T>
T predator_prey(const T* p, long steps) {
  const double h = 0.002;
  T u = 1.0, v = 0.5, s = 0.0, a, b, c, d, e, f, g, k;
  for (long step = 0; step < steps; ++step) {
    rates<T>(p, u, v, a, b);
    rates<T>(p, u + 0.5 * h * a, v + 0.5 * h * b, c, d);
    rates<T>(p, u + 0.5 * h * c, v + 0.5 * h * d, e, f);
    rates<T>(p, u + h * e, v + h * f, g, k);
    u += h / 6.0 * (a + 2.0 * c + 2.0 * e + g);
    v += h / 6.0 * (b + 2.0 * d + 2.0 * f + k);
    s += (u - 1.0) * (u - 1.0);
  }
  return s;
}

template <class T>
T log_sum_exp(const T* terms, long n) {
  const T* top = terms;
  for (long i = 1; i < n; ++i)
    if (terms[i] > *top) top = terms + i;
  T total = 0.0;
  for (long i = 0; i < n; ++i) total += exp(terms[i] - *top);
  return *top + log(total);
}

template <class T>
T gaussian_mixture(const T* p, const double* points, long n, long d, long k) {
  const long width = d * (d + 1) / 2;
  const T *means = p + k, *factors = means + k * d;
  vector<T> scales(k * d), offsets(p, p + k), centred(d), terms(k);
  T total = 0.0;
  for (long c = 0; c < k; ++c) {
    const T* factor = factors + c * width;
    for (long j = 0; j < d; ++j) {
      offsets[c] += factor[j];
      scales[c * d + j] = exp(factor[j]);
      total += 0.5 * scales[c * d + j] * scales[c * d + j];
    }
    for (long j = d; j < width; ++j) total += 0.5 * factor[j] * factor[j];
  }
  for (long i = 0; i < n; ++i) {
    for (long c = 0; c < k; ++c) {
      for (long j = 0; j < d; ++j) centred[j] = points[i * d + j] - means[c * d + j];
      const T* entry = factors + c * width + d;
      T square = 0.0;
      for (long j = 0; j < d; ++j) {
        T z = scales[c * d + j] * centred[j];
        for (long m = 0; m < j; ++m) z += *entry++ * centred[m];
        square += z * z;
      }
      terms[c] = offsets[c] - 0.5 * square;
    }
    total += log_sum_exp(terms.data(), k);
  }
  return total - double(n) * log_sum_exp(p, k);
}

// `row` is a camera, a point and a weight. A tape that is replayed has the feature as an input.
template <class T, class Feature>
void reproject(const T* row, const Feature* feature, T* out) {
  const T &a = row[0], &b = row[1], &c = row[2];
  T x = row[11] - row[3], y = row[12] - row[4], z = row[13] - row[5];
  T cx = b * z - c * y, cy = c * x - a * z, cz = a * y - b * x;
  T square = a * a + b * b + c * c;
  if (square > 0.0) {
    T angle = sqrt(square);
    T cosine = cos(angle), sinc = sin(angle) / angle;
    T along = (a * x + b * y + c * z) * (1.0 - cosine) / square;
    x = x * cosine + cx * sinc + a * along;
    y = y * cosine + cy * sinc + b * along;
    z = z * cosine + cz * sinc + c * along;
  } else {
    x += cx, y += cy, z += cz;
  }
  T u = x / z, v = y / z;
  T r2 = u * u + v * v;
  T zoom = row[6] * (1.0 + r2 * (row[9] + row[10] * r2));
  out[0] = row[14] * (u * zoom + row[7] - feature[0]);
  out[1] = row[14] * (v * zoom + row[8] - feature[1]);
}

// The 15 variables of each of `call.batch` observations.
inline void gather(const Call& call, long first, double* rows) {
  const long* seen = static_cast<const long*>(call.arrays[0]);
  const double *points = call.x + 11 * call.sizes[4], *weights = call.x + call.n - call.sizes[0];
  for (long i = first; i < first + call.batch; ++i, rows += 15) {
    for (long j = 0; j < 11; ++j) rows[j] = call.x[11 * seen[2 * i] + j];
    for (long j = 0; j < 3; ++j) rows[11 + j] = points[3 * seen[2 * i + 1] + j];
    rows[14] = weights[i];
  }
}

// Row k of the blocks of those observations, from the gradient of the sum of their residuals k.
inline void scatter(const Call& call, long first, long k, const double* gradient) {
  for (long i = 0; i < call.batch; ++i)
    for (long j = 0; j < 15; ++j) call.derivative[30 * (first + i) + 15 * k + j] = *gradient++;
}

template <class T>
T sigmoid(const T& x) {
  return 1.0 / (1.0 + exp(-x));
}

template <class T>
T lstm(const T* p, const double* text, long n, long d, const double* start, long layers) {
  const T* outer = p + 8 * layers * d;
  vector<T> state(start, start + 2 * layers * d), x(d);
  T total = 0.0;
  for (long t = 0; t < n - 1; ++t) {
    for (long j = 0; j < d; ++j) x[j] = text[t * d + j] * outer[j];
    for (long layer = 0; layer < layers; ++layer) {
      const T *w = p + 8 * layer * d, *b = w + 4 * d;
      T *hidden = &state[2 * layer * d], *cell = hidden + d;
      for (long j = 0; j < d; ++j) {
        T forget = sigmoid<T>(x[j] * w[j] + b[j]);
        T admit = sigmoid<T>(hidden[j] * w[d + j] + b[d + j]);
        T emit = sigmoid<T>(x[j] * w[2 * d + j] + b[2 * d + j]);
        T change = tanh(hidden[j] * w[3 * d + j] + b[3 * d + j]);
        cell[j] = cell[j] * forget + admit * change;
        x[j] = hidden[j] = emit * tanh(cell[j]);
      }
    }
    T norm = 2.0;
    for (long j = 0; j < d; ++j) {
      x[j] = x[j] * outer[d + j] + outer[2 * d + j];
      norm += exp(x[j]);
    }
    T log_norm = log(norm);
    for (long j = 0; j < d; ++j) total += text[(t + 1) * d + j] * (log_norm - x[j]);
  }
  return total / double((n - 1) * d);
}

template <class T>
T minor_of(const T* a, long n, long row, long* after) {
  if (row == n - 1) return a[row * n + after[n]];
  T total = 0.0;
  for (long i = 0, before = n; i < n - row; ++i) {
    const long column = after[before];
    after[before] = after[column];
    T rest = minor_of(a, n, row + 1, after);
    after[before] = column;
    if (i % 2) total -= a[row * n + column] * rest;
    else total += a[row * n + column] * rest;
    before = column;
  }
  return total;
}

template <class T>
T determinant(const T* a, long n) {
  vector<long> after(n + 1);
  std::iota(after.begin(), after.end() - 1, 1);
  return minor_of(a, n, 0, after.data());
}

template <class T>
T evaluate(const Call& call, const T* x) {
  const long* s = call.sizes;
  switch (call.kind) {
    case ROSENBROCK: return rosenbrock(x, call.n);
    case GARCH: return garch(x, call.data(0), s[0]);
    case LOGISTIC: return logistic(x, call.data(0), call.data(1), s[0], s[1]);
    case LENNARD_JONES: return lennard_jones(x, call.n / 3);
    case ADVECTION: return advection(x, call.n, s[0]);
    case PREDATOR_PREY: return predator_prey(x, s[0]);
    case GAUSSIAN_MIXTURE: return gaussian_mixture(x, call.data(0), s[0], s[1], s[2]);
    case LSTM: return lstm(x, call.data(0), s[0], s[1], call.data(1), s[2]);
    default: return determinant(x, s[0]);
  }
}

}  // namespace bench
