"""The score test and the effects as the paper writes them: dense, in float64, with statsmodels for the fits."""

from warnings import catch_warnings

import numpy as np
import statsmodels.api as sm
from statsmodels.tools.sm_exceptions import ModelWarning

LINKS = {
    "log": sm.families.links.Log,
    "identity": sm.families.links.Identity,
    "logit": sm.families.links.Logit,
    "probit": sm.families.links.Probit,
    "cloglog": sm.families.links.CLogLog,
    "inverse": sm.families.links.InversePower,
    "sqrt": sm.families.links.Sqrt,
}


def create_family(name, link, dispersion=None):
    link = LINKS[link]()
    if name == "negative_binomial":
        return sm.families.NegativeBinomial(link, alpha=dispersion, check_link=False)
    kinds = {"poisson": "Poisson", "gaussian": "Gaussian", "binomial": "Binomial", "gamma": "Gamma"}
    return getattr(sm.families, kinds[name])(link, check_link=False)


def build_design_matrix(z, group):
    return np.column_stack([group[:, None] == np.unique(group), z]).astype(float)


def _fit_glm(y, z, family, offset=None, start=None):
    with catch_warnings(action="ignore", category=ModelWarning):  # unusual links, and redundant covariates
        return sm.GLM(y, z, family, offset).fit(start, tol=1e-11, maxiter=200)


def fit_null_model(y, z, family):
    """μ, ε, W and the scale."""
    mean = _fit_glm(y, z, family).mu
    variance = family.variance(mean)
    slope = family.link.deriv(mean)
    free_scale = isinstance(family, sm.families.Gaussian | sm.families.Gamma)
    scale = np.mean((y - mean) ** 2 / variance) if free_scale else 1.0
    return mean, (y - mean) / (variance * slope), 1 / (variance * slope**2), scale


def compute_statistics(x, z, residual, weight, studentize="empirical", scale=1.0):
    """T for each row of x."""
    x = np.atleast_2d(x)
    root = np.sqrt(weight)[:, None]
    nu = x - (z @ np.linalg.lstsq(root * z, root * x.T)[0]).T
    products = nu * residual
    variance = products.var(axis=1) if studentize == "empirical" else scale * (weight * nu**2).mean(axis=1)
    return products.sum(axis=1) / np.sqrt(len(residual) * variance)


def add_half_counts(y, x, family):
    """Half a count is spread over the samples of each side, and so is half a failure for a binomial."""
    if isinstance(family, sm.families.Gaussian | sm.families.Gamma):
        return y
    share = 1 / np.where(x != 0, np.sum(x != 0), np.sum(x == 0))
    return (y + share / 2) / (1 + share * isinstance(family, sm.families.Binomial))


def fit_full_model(y, x, z, family):
    """The coefficient of x, with its sandwich and its model-based standard error."""
    columns = np.column_stack([z, x])
    columns = columns[:, abs(np.diag(np.linalg.qr(columns, "r"))) > 1e-8]
    fit = _fit_glm(y, columns, family)
    slope = 1 / family.link.deriv(fit.mu)
    curvature = -fit.model.hessian(fit.params, 1.0, observed=isinstance(family.link, LINKS["log"]))
    influence = columns @ np.linalg.inv(curvature)[-1] * (y - fit.mu) * slope / family.variance(fit.mu)
    return fit.params[-1], np.linalg.norm(influence), fit.bse[-1]


def compute_deviance_root(y, x, z, family, effect):
    """√(2·log likelihood ratio) between the full fit and the one with this coefficient of x."""
    held = full = _fit_glm(y, np.column_stack([z, x]), family)
    for nearer in np.linspace(full.params[-1], effect, 6)[1:]:  # from a cold start, statsmodels can diverge
        held = _fit_glm(y, z, family, nearer * x, held.params[: z.shape[1]])
    return np.sqrt(held.deviance - full.deviance)
