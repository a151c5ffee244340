"""The univariate log-densities. Each broadcasts its arguments and sums over all their entries."""

from typing import Any

from flattape.stats import formulas
from flattape.stats.summation import summed


def norm_logpdf(x: Any, loc: Any = 0.0, scale: Any = 1.0) -> Any:
    """The normal distribution with mean `loc` and standard deviation `scale`."""
    return summed(formulas.NORM, x, loc, scale)


def lognorm_logpdf(x: Any, s: Any, loc: Any = 0.0, scale: Any = 1.0) -> Any:
    """The distribution in which `log(x - loc)` has mean `log(scale)` and standard deviation `s`."""
    return summed(formulas.LOGNORM, x, s, loc, scale)


def t_logpdf(x: Any, df: Any, loc: Any = 0.0, scale: Any = 1.0) -> Any:
    """Student's t with `df` degrees of freedom."""
    return summed(formulas.T, x, df, loc, scale)


def gamma_logpdf(x: Any, a: Any, loc: Any = 0.0, scale: Any = 1.0) -> Any:
    """The gamma distribution with shape `a` and rate `1 / scale`."""
    return summed(formulas.GAMMA, x, a, loc, scale)


def beta_logpdf(x: Any, a: Any, b: Any, loc: Any = 0.0, scale: Any = 1.0) -> Any:
    """The beta distribution from `loc` to `loc + scale`."""
    return summed(formulas.BETA, x, a, b, loc, scale)


def expon_logpdf(x: Any, loc: Any = 0.0, scale: Any = 1.0) -> Any:
    """The exponential distribution with rate `1 / scale`."""
    return summed(formulas.EXPON, x, loc, scale)


def poisson_logpmf(k: Any, mu: Any) -> Any:
    """The Poisson distribution with mean `mu`."""
    return summed(formulas.POISSON, k, mu)


def bernoulli_logit_logpmf(k: Any, logit: Any) -> Any:
    """Outcomes 0 or 1, where 1 has the probability `expit(logit)`."""
    return summed(formulas.BERNOULLI_LOGIT, k, logit)


def binom_logpmf(k: Any, n: Any, p: Any) -> Any:
    """`k` successes in `n` trials, each with the probability `p`."""
    return summed(formulas.BINOM, k, n, p)


def nbinom_logpmf(k: Any, n: Any, p: Any) -> Any:
    """`k` failures before the `n`-th success. `n` need not be whole."""
    return summed(formulas.NBINOM, k, n, p)
