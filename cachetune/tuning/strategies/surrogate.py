"""Predicts, from the candidates tried, how fast the others are and whether they can run."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

_PRIOR_WEIGHT = 0.25
"""The squared distance that one step in every feature is expected to make."""
_PRIOR_NOISE = 0.01
_LEAST_NOISE = 1e-6
_FITTING_STEPS = 30
_RIDGE = 0.5
_NEWTON_STEPS = 12


def _matern(squared: Array) -> tuple[Array, Array]:
    """Correlation at these squared distances, and its derivative by them."""
    root = np.sqrt(5 * np.maximum(squared, 0))
    decay = np.exp(-root)
    return (1 + root + root**2 / 3) * decay, -5 / 6 * (1 + root) * decay


def _fit(features: Array, targets: Array) -> tuple[Array, float]:
    """The features' weights and the noise that best explain the targets.

    It climbs the marginal likelihood, under a unit normal prior on their logarithms, with a step
    that shrinks whenever its gradient changes sign.
    """
    gaps = (features[:, None] - features[None]) ** 2
    prior = np.log([_PRIOR_WEIGHT / features.shape[1]] * features.shape[1] + [_PRIOR_NOISE])
    logs, steps, before = prior.copy(), np.full_like(prior, 0.3), np.zeros_like(prior)
    for _ in range(_FITTING_STEPS):
        weights, noise = np.exp(logs[:-1]), np.exp(logs[-1]) + _LEAST_NOISE
        correlation, slope = _matern(gaps @ weights)
        inverse = np.linalg.inv(correlation + noise * np.eye(len(targets)))
        solved = inverse @ targets
        pull = (np.outer(solved, solved) * len(targets) / (targets @ solved + 1e-12) - inverse) / 2
        gradient = np.append(np.tensordot(pull * slope, gaps) * weights, np.trace(pull) * noise)
        direction = np.sign(gradient - (logs - prior))
        steps *= np.where(direction * before < 0, 0.5, 1.1)
        logs, before = logs + direction * steps, direction
    return np.exp(logs[:-1]), float(np.exp(logs[-1]) + _LEAST_NOISE)


def chance_to_run(features: Array, tried: Sequence[int], ran: Sequence[bool]) -> Array:
    """By logistic regression: limits such as shared memory are nearly planes in the sizes' logarithms."""
    if all(ran):
        return np.ones(len(features))
    inputs = np.column_stack([features - features.mean(0), np.ones(len(features))])
    known, weights = inputs[tried], np.zeros(inputs.shape[1])
    for _ in range(_NEWTON_STEPS):
        chance = (1 + np.tanh(known @ weights / 2)) / 2
        curvature = (known.T * chance * (1 - chance)) @ known + _RIDGE * np.eye(len(weights))
        weights += np.linalg.solve(curvature, known.T @ (np.array(ran) - chance) - _RIDGE * weights)
    return (1 + np.tanh(inputs @ weights / 2)) / 2


class Surrogate:
    """A Gaussian process. `mean` and `deviation` hold a prediction for every candidate."""

    def __init__(self, features: Array, measured: Sequence[int], speeds: Array) -> None:
        centred = speeds - speeds.mean()
        weights, self._noise = _fit(features[measured], centred)
        self._scaled = features * np.sqrt(weights)
        across = self._correlations(measured)
        root = np.linalg.cholesky(across[:, measured] + self._noise * np.eye(len(measured)))
        self._explained, whitened = np.linalg.solve(root, across), np.linalg.solve(root, centred)
        self._amplitude = float(np.mean(whitened**2)) + 1e-12
        self.mean: Array = speeds.mean() + whitened @ self._explained

    def _correlations(self, rows: Sequence[int]) -> Array:
        norms = (self._scaled**2).sum(1)
        return _matern(norms[rows, None] + norms - 2 * self._scaled[rows] @ self._scaled.T)[0]

    @property
    def deviation(self) -> Array:
        return np.sqrt(self._amplitude * np.maximum(1 - (self._explained**2).sum(0), 0))

    def expect(self, index: int) -> None:
        """This candidate will be measured, which leaves less to learn from those like it."""
        left = self._correlations([index])[0] - self._explained[:, index] @ self._explained
        self._explained = np.vstack([self._explained, left / np.sqrt(max(left[index], 0) + self._noise)])
