"""A reference implementation of the improvement in fit, with dense matrices, a general solver and loops."""

import numpy as np
from scipy.linalg import eigh
from scipy.optimize import minimize


def solve_equation_21(h1, h2, penalty, bound):
    """Equation (21): the maximum of (H₂′a)² subject to a′H₁a ≤ 1 and a′La ≤ λ."""
    whiten = np.linalg.inv(np.linalg.cholesky(h1 + penalty / bound)).T  # only so that the solver is well scaled
    gradient = whiten.T @ h2
    forms = [whiten.T @ form @ whiten for form in (h1, penalty / bound)]
    limits = [{"type": "ineq", "fun": lambda b, m=m: 1 - b @ m @ b, "jac": lambda b, m=m: -2 * m @ b} for m in forms]
    unit = gradient / np.linalg.norm(gradient)
    best = minimize(lambda b: -unit @ b, unit, jac=lambda b: -unit, method="SLSQP", constraints=limits, tol=1e-13)
    return (gradient @ best.x) ** 2


def fit_kernel_ridge(features, group, y):
    """Return the residuals and their degrees of freedom, with the penalty by generalized cross-validation."""
    n = len(y)
    indicators = (group[:, None] == np.unique(group)).astype(float)
    design = np.column_stack([indicators, features])
    fits = []
    for alpha in np.logspace(-4, 4, 17):
        penalty = np.diag(np.r_[np.zeros(indicators.shape[1]), np.full(features.shape[1], alpha)])
        hat = design @ np.linalg.solve(design.T @ design + penalty, design.T)
        residual = y - hat @ y
        degrees_of_freedom = n - np.trace(hat)
        charged = n - indicators.shape[1] - 1.4 * (np.trace(hat) - indicators.shape[1])
        fits.append((residual @ residual / charged**2, residual, degrees_of_freedom))
    return min(fits, key=lambda fit: fit[0])[1:]


def compute_one_step_error(epsilon, f):
    """Equation (23) at β = 1, where E[f | Z] = 0."""
    return np.mean((epsilon - f) ** 2)


def compute_min_roughness(h1):
    """The least a′a / a′H₁a: bounds are given as multiples of it."""
    return eigh(np.eye(len(h1)), h1, eigvals_only=True)[0]


def compute_leave_one_out_loss(h, epsilon, penalty, scale):
    """The change in mean squared error from scaled ridge fits whose H₂ has not seen the sample that they predict."""
    n = len(h)
    inverse = scale * np.linalg.inv(h.T @ h / len(h) + penalty * np.eye(h.shape[1]))
    whole = h @ inverse @ h.T @ epsilon / n
    held_out = [h[i] @ inverse @ np.delete(h, i, 0).T @ np.delete(epsilon, i) / (n - 1) for i in range(n)]
    return np.mean(whole**2 - 2 * epsilon * held_out)


def draw_multiplier_statistics(h, epsilon, f, count, rng):
    """T of equation (16) with no smoothness bound, and U of equation (19), with a multiplier for each sample."""
    n = len(h)
    scores = h * epsilon[:, None]
    gains = epsilon**2 - (epsilon - f) ** 2
    xi = rng.normal(size=(count, n))
    drawn = xi @ (scores - scores.mean(axis=0)) / n
    return np.sum(drawn @ np.linalg.inv(h.T @ h / n) * drawn, axis=1), np.abs(xi @ (gains - gains.mean()) / n)


def compute_plug_in_information(x, y):
    """Σ p·log(p / p_x·p_y) over the table of two discrete variables."""
    probabilities = np.array([[np.mean((x == a) & (y == b)) for b in np.unique(y)] for a in np.unique(x)])
    independent = np.outer(probabilities.sum(axis=1), probabilities.sum(axis=0))
    return np.sum(probabilities * np.log(probabilities / independent))
