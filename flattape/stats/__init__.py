"""Has log-densities that are summed over their data and recorded as one node.

The node has an edge for each active entry of an argument, however many data points there are. Each
function returns a float, or under a transform a traced value that passes for one.

Start with `formulas`, which declares the univariate densities in the language of the op table.
`node` records any density.
"""

from flattape.stats.multivariate_normal import multivariate_normal_logpdf
from flattape.stats.simplex import categorical_logit_logpmf, dirichlet_logpdf
from flattape.stats.univariate import (
    bernoulli_logit_logpmf,
    beta_logpdf,
    binom_logpmf,
    expon_logpdf,
    gamma_logpdf,
    lognorm_logpdf,
    nbinom_logpmf,
    norm_logpdf,
    poisson_logpmf,
    t_logpdf,
)

__all__ = [
    "bernoulli_logit_logpmf",
    "beta_logpdf",
    "binom_logpmf",
    "categorical_logit_logpmf",
    "dirichlet_logpdf",
    "expon_logpdf",
    "gamma_logpdf",
    "lognorm_logpdf",
    "multivariate_normal_logpdf",
    "nbinom_logpmf",
    "norm_logpdf",
    "poisson_logpmf",
    "t_logpdf",
]
