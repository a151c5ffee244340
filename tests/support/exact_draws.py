"""The slopes of draws at a fixed quantile in mpmath, as integrals of the score over one tail."""

import mpmath as mp


def _over_tail(log_density, score, start, width):
    """Integrate away from the score's zero, so that nothing cancels. The score must rise."""
    side = 1 if score(start) > 0 else -1
    level, points = log_density(start), [mp.mpf(0), width]
    while log_density(start + side * points[-1]) > level - 70:
        points.append(points[-1] + min(points[-1], max(1, points[-1] - 50)))

    def integrand(s):
        return score(start + side * s) * mp.exp(log_density(start + side * s) - level)

    return side * mp.quad(integrand, points, method="gauss-legendre")


def gamma_slope(a, x):
    with mp.workdps(25 + abs(int(mp.log10(a)))):
        a, x = mp.mpf(a), mp.mpf(x)
        if a < 50:
            density = x ** (a - 1) * mp.exp(-x) * mp.rgamma(a)
            ends = (0, x) if x < a else (x, mp.inf)
            tail = mp.diff(lambda s: mp.gammainc(a * s, *ends, regularized=True), 1) / a
            return float((-tail if x < a else tail) / density)
        psi, width = mp.digamma(a), 1 / (mp.sqrt(a) + abs(x - a))
        return float(
            x * _over_tail(lambda w: a * w - mp.exp(w), lambda w: w - psi, mp.log(x), width)
        )


def _logit_slope(a, b, odds):
    def log_density(z):
        return a * z - (a + b) * mp.log1p(mp.exp(z))

    mean = mp.digamma(a) - mp.digamma(a + b)
    width = 1 / (1 + mp.sqrt(min(a, b)) + abs(a - b * odds) / (1 + odds))
    return _over_tail(log_density, lambda z: -mp.log1p(mp.exp(-z)) - mean, mp.log(odds), width)


@mp.workdps(40)
def beta_slopes(a, b, x):
    a, b, x = map(mp.mpf, (a, b, x))
    logits = _logit_slope(a, b, x / (1 - x)), -_logit_slope(b, a, (1 - x) / x)
    return [float(x * (1 - x) * slope) for slope in logits]


@mp.workdps(40)
def f_slopes(m, n, f):
    m, n, f = map(mp.mpf, (m, n, f))
    in_m, in_n = _logit_slope(m / 2, n / 2, m * f / n), _logit_slope(n / 2, m / 2, n / (m * f))
    return [float(f * (in_m / 2 - 1 / m)), float(f * (1 / n - in_n / 2))]


def student_slope(df, t):
    return f_slopes(1, df, mp.mpf(t) ** 2)[1] / (2 * t)
