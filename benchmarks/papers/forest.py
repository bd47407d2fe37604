"""A small compiled random forest with the defaults of ranger, which the paper uses, but for the number of trees.

The studies refit forests some 200,000 times on a few hundred rows, where most of the time of scikit-learn's goes
on overhead for each tree. permscreen takes this one as it takes any scikit-learn regressor. Nearly all refits are
on one covariate or on rare mutations, so each of those has a routine of its own.
"""

import numba
import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin

MIN_NODE_SIZE = 5
jit_cached = numba.njit(cache=True, error_model="numpy")


class Forest(RegressorMixin, BaseEstimator):
    """Bootstrapped trees. Each node tries floor(sqrt(p)) columns, and is a leaf if none of them splits it."""

    def __init__(self, n_estimators: int = 50, random_state: int | None = None) -> None:
        self.n_estimators = n_estimators
        self.random_state = random_state

    def fit(self, z: np.ndarray, y: np.ndarray) -> Forest:
        rng = np.random.default_rng(self.random_state)
        n = len(y)
        y = np.array(y)
        bags = rng.integers(n, size=(self.n_estimators, n)) + n * np.arange(self.n_estimators)[:, None]
        counts = np.bincount(bags.ravel(), minlength=bags.size).reshape(bags.shape).astype(float)
        if z.shape[1] == 1:
            self.predict_ = _predict_steps
            self.trees_ = _grow_steps(z.ravel(), np.argsort(z.ravel()), y, counts)
        elif ((z == 0) | (z == 1)).all():
            self.predict_ = _predict_binary
            self.trees_ = _grow_binary(*_find_carriers(z), y, counts, rng)
        else:
            self.predict_ = _predict_trees
            self.trees_ = _grow_trees(np.ascontiguousarray(z.T), y, counts, rng)
        return self

    def predict(self, z: np.ndarray) -> np.ndarray:
        return self.predict_(np.ascontiguousarray(z), np.argsort(z[:, 0]), *self.trees_)


@jit_cached
def _compute_gain(partial_sum, weight, total, size):
    return partial_sum**2 / weight + (total - partial_sum) ** 2 / (size - weight)


@jit_cached
def _compute_unsplit_gain(total, size):
    return total**2 / size * (1 + 1e-12)


@jit_cached
def _draw_candidate(candidates, k, rng):
    """The k-th column of a draw without replacement."""
    pick = k + int(rng.random() * (len(candidates) - k))
    candidates[pick], candidates[k] = candidates[k], candidates[pick]
    return candidates[k]


@jit_cached
def _compute_cumulative_sums(rows, y, count):
    weights = np.zeros(len(rows) + 1)
    sums = np.zeros(len(rows) + 1)
    for k, i in enumerate(rows):
        weights[k + 1] = weights[k] + count[i]
        sums[k + 1] = sums[k] + count[i] * y[i]
    return weights, sums


@jit_cached
def _find_best_split(weights, sums, first, last):
    """Return the gain and index of the best split of sorted rows, or index 0 for none. Values must not tie."""
    size = weights[last] - weights[first]
    total = sums[last] - sums[first]
    best = _compute_unsplit_gain(total, size)
    split_index = 0
    for k in range(first + 1, last if size > MIN_NODE_SIZE else 0):
        gain = _compute_gain(sums[k] - sums[first], weights[k] - weights[first], total, size)
        if gain > best:
            best = gain
            split_index = k
    return best, split_index


@jit_cached
def _grow_trees(columns, y, counts, rng):
    """Node v tests `column[v] <= value[v]`, and has children `child[v]` and `child[v] + 1`; a leaf predicts `value`."""
    shape = (len(counts), 2 * len(y))
    candidates = np.arange(len(columns))
    column = np.zeros(shape, np.int32)
    child = np.zeros(shape, np.int32)
    value = np.zeros(shape)
    for tree, count in enumerate(counts):
        nodes = [np.flatnonzero(count)]
        node = 0
        while node < len(nodes):
            best = -1.0
            left = nodes[node]
            right = nodes[node]
            for k in range(int(np.sqrt(len(columns)))):
                j = _draw_candidate(candidates, k, rng)
                rows = nodes[node][np.argsort(columns[j][nodes[node]])]
                weights, sums = _compute_cumulative_sums(rows, y, count)
                gain, split_index = _find_best_split(weights, sums, 0, len(rows))
                if split_index and gain > best:
                    best = gain
                    left = rows[:split_index]
                    right = rows[split_index:]
                    column[tree, node] = j
                    child[tree, node] = len(nodes)
                    value[tree, node] = (columns[j, left[-1]] + columns[j, right[0]]) / 2
                elif best < 0:
                    value[tree, node] = sums[-1] / weights[-1]
            if child[tree, node]:
                nodes.append(left)
                nodes.append(right)
            node += 1
    return column, child, value


@jit_cached
def _predict_trees(z, order, column, child, value):
    total = np.zeros(len(z))
    for tree in range(len(child)):
        for i in order:  # Sorted rows take the same branches, which helps branch prediction.
            node = 0
            while child[tree, node]:
                left = child[tree, node]
                node = left if z[i, column[tree, node]] <= value[tree, node] else left + 1
            total[i] += value[tree, node]
    return total / len(child)


@jit_cached
def _grow_steps(x, order, y, counts):
    """On one column a tree is a step function: the upper end and the value of each leaf, from left to right."""
    ends = np.full(counts.shape, np.inf)
    value = np.zeros(counts.shape)
    for tree, count in enumerate(counts):
        rows = order[count[order] > 0]
        weights, sums = _compute_cumulative_sums(rows, y, count)
        stack = [len(rows)]
        first = np.int64(0)
        leaf = np.int64(0)
        while first < len(rows):
            last = stack[-1]
            _, split_index = _find_best_split(weights, sums, first, last)
            if split_index:
                stack.append(split_index)
            else:
                value[tree, leaf] = (sums[last] - sums[first]) / (weights[last] - weights[first])
                if last < len(rows):
                    ends[tree, leaf] = (x[rows[last - 1]] + x[rows[last]]) / 2
                first = stack.pop()
                leaf += 1
    return ends, value


@jit_cached
def _predict_steps(z, order, ends, value):
    total = np.zeros(len(z))
    for tree in range(len(ends)):
        leaf = 0
        for i in order:
            while z[i, 0] > ends[tree, leaf]:
                leaf += 1
            total[i] += value[tree, leaf]
    return total / len(ends)


@jit_cached
def _find_carriers(z):
    """The rows with a 1 in column j are `carriers[starts[j]:starts[j + 1]]`."""
    columns, carriers = np.nonzero(z.T)
    return np.searchsorted(columns, np.arange(z.shape[1] + 1)), carriers


@jit_cached
def _grow_binary(starts, carriers, y, counts, rng):
    """A split moves the carriers of `column[v]` from node `parent[v]` to a new node v. The other rows stay."""
    column = np.full(counts.shape, -1)
    parent = np.full(counts.shape, -1)
    value = np.zeros(counts.shape)
    size = np.empty(len(y))
    total = np.empty(len(y))
    candidates = np.arange(len(starts) - 1)
    for tree, count in enumerate(counts):
        row_nodes = np.zeros(len(y), np.int64)
        node = np.int64(0)
        nodes = np.int64(1)
        size[0] = count.sum()
        total[0] = (count * y).sum()
        while node < nodes:
            best = _compute_unsplit_gain(total[node], size[node])
            best_column = -1
            for k in range(int(np.sqrt(len(candidates))) if size[node] > MIN_NODE_SIZE else 0):
                j = _draw_candidate(candidates, k, rng)
                weight = 0.0
                partial_sum = 0.0
                for i in carriers[starts[j] : starts[j + 1]]:
                    if row_nodes[i] == node:
                        weight += count[i]
                        partial_sum += count[i] * y[i]
                gain = _compute_gain(partial_sum, weight, total[node], size[node])
                if 0 < weight < size[node] and gain > best:
                    best = gain
                    best_column = j
                    size[nodes] = weight
                    total[nodes] = partial_sum
            if best_column < 0:
                value[tree, node] = total[node] / size[node]
                node += 1
                continue
            _move_rows(row_nodes, carriers[starts[best_column] : starts[best_column + 1]], node, nodes)
            size[node] -= size[nodes]
            total[node] -= total[nodes]
            column[tree, nodes] = best_column
            parent[tree, nodes] = node
            nodes += 1
    return column, parent, value


@jit_cached
def _move_rows(row_nodes, rows, source, destination):
    for i in rows:
        if row_nodes[i] == source:
            row_nodes[i] = destination


@jit_cached
def _predict_binary(z, order, column, parent, value):
    starts, carriers = _find_carriers(z)
    total = np.zeros(len(order))
    for tree in range(len(column)):
        row_nodes = np.zeros(len(z), np.int64)
        for node in np.flatnonzero(column[tree] >= 0):
            j = column[tree, node]
            _move_rows(row_nodes, carriers[starts[j] : starts[j + 1]], parent[tree, node], node)
        total += value[tree][row_nodes]
    return total / len(column)
