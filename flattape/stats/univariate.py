"""Has the univariate log-densities. Each broadcasts its arguments and sums over all entries."""

from numpy.typing import ArrayLike

from flattape.stats import formulas
from flattape.stats.summation import summed


def norm_logpdf(x: ArrayLike, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0) -> float:
    """Sum the normal log-density with mean `loc` and standard deviation `scale`."""
    return summed(formulas.NORM, x, loc, scale)


def lognorm_logpdf(
    x: ArrayLike, s: ArrayLike, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0
) -> float:
    """Sum the lognormal log-density.

    `log(x - loc)` is normal, with mean `log(scale)` and standard deviation `s`.
    """
    return summed(formulas.LOGNORM, x, s, loc, scale)


def t_logpdf(x: ArrayLike, df: ArrayLike, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0) -> float:
    """Sum the log-density of Student's t with `df` degrees of freedom."""
    return summed(formulas.T, x, df, loc, scale)


def gamma_logpdf(x: ArrayLike, a: ArrayLike, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0) -> float:
    """Sum the gamma log-density with shape `a` and rate `1 / scale`."""
    return summed(formulas.GAMMA, x, a, loc, scale)


def beta_logpdf(
    x: ArrayLike, a: ArrayLike, b: ArrayLike, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0
) -> float:
    """Sum the log-density of the beta distribution from `loc` to `loc + scale`."""
    return summed(formulas.BETA, x, a, b, loc, scale)


def expon_logpdf(x: ArrayLike, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0) -> float:
    """Sum the exponential log-density with rate `1 / scale`."""
    return summed(formulas.EXPON, x, loc, scale)


def poisson_logpmf(k: ArrayLike, mu: ArrayLike) -> float:
    """Sum the Poisson log-probabilities of the counts `k`, with mean `mu`."""
    return summed(formulas.POISSON, k, mu)


def bernoulli_logit_logpmf(k: ArrayLike, logit: ArrayLike) -> float:
    """Sum the log-probabilities of outcomes 0 or 1, where 1 has the probability `expit(logit)`."""
    return summed(formulas.BERNOULLI_LOGIT, k, logit)


def binom_logpmf(k: ArrayLike, n: ArrayLike, p: ArrayLike) -> float:
    """Sum the log-probabilities of `k` successes in `n` trials, each with the probability `p`."""
    return summed(formulas.BINOM, k, n, p)


def nbinom_logpmf(k: ArrayLike, n: ArrayLike, p: ArrayLike) -> float:
    """Sum the log-probabilities of `k` failures before the `n`-th success.

    `n` need not be whole.
    """
    return summed(formulas.NBINOM, k, n, p)
