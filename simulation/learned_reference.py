"""Reference implementations of GCM, PCM and the comparators, with one scikit-learn refit for each draw."""

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import KernelCenterer


def compute_statistic(nu, epsilon):
    r = nu * epsilon
    return r.sum() / np.sqrt(len(r) * r.var())


def compute_residual(learner, z, y):
    return y - clone(learner).fit(z, y).predict(z)


def compute_gcm(y, z, xs, y_learner, x_learner):
    """Algorithm 3: T for each row of `xs`."""
    epsilon = compute_residual(y_learner, z, y)
    return np.array([compute_statistic(compute_residual(x_learner, z, x), epsilon) for x in xs])


def compute_pcm(training, y, z, xs, y_learner, x_learner, f_learner):
    """Algorithm 4: T for each row of `xs`. `training` is (x, y, z) of the other half."""
    x2, y2, z2 = training
    m_p = clone(f_learner).fit(np.column_stack([x2, z2]), y2)
    m_q = clone(f_learner).fit(z2, m_p.predict(np.column_stack([x2, z2]))).predict(z)
    epsilon = compute_residual(y_learner, z, y)
    projections = (m_p.predict(np.column_stack([x, z])) - m_q for x in xs)
    return np.array([compute_statistic(compute_residual(x_learner, z, f), epsilon) for f in projections])


def compute_standardized_flip(x, y, design, mean, variance, signs):
    """De Santis and others' statistic for a log link, in their n x n matrices."""
    root = np.diag(mean / np.sqrt(variance))
    flip = np.diag(signs)
    projection = np.eye(len(x)) - root @ design @ np.linalg.inv(design.T @ root @ root @ design) @ design.T @ root
    score = x @ root @ projection @ flip @ ((y - mean) / np.sqrt(variance))
    return score / np.sqrt(x @ root @ projection @ flip @ projection @ flip @ projection @ root @ x)


class CenteredKernelRidge(RegressorMixin, BaseEstimator):
    """scikit-learn's kernel ridge, given a free intercept."""

    def __init__(self, alpha, gamma):
        self.alpha = alpha
        self.gamma = gamma

    def fit(self, z, y):
        gram = rbf_kernel(z, gamma=self.gamma)
        self.z_ = z
        self.mean_ = y.mean()
        self.centerer_ = KernelCenterer().fit(gram)
        self.ridge_ = KernelRidge(self.alpha, kernel="precomputed").fit(self.centerer_.transform(gram), y - y.mean())
        return self

    def predict(self, z):
        return self.mean_ + self.ridge_.predict(self.centerer_.transform(rbf_kernel(z, self.z_, gamma=self.gamma)))
