"""A surrogate model: a smooth estimate of each configuration's loss on any shape, on which a small tree is trained.

A tree fitted to a few hundred noisy shapes overfits. A forest does not, but is too large to ship, so it labels
thousands of synthetic shapes near the measured ones. It also imputes the unmeasured pairs."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench.heuristics.features import feature_values
from workbench.heuristics.timing_tables.timings import Timings

Matrix = NDArray[np.float64]

FOREST_SIZE = 100
SYNTHETIC_COUNT = 6000
SVD_RANK = 16
# Losses are clipped to this, about 1.6 times the best time; larger ones do not help to separate shapes.
MAX_LOSS = 0.5
# If a smaller fraction of a shape's neighbors is measured, the worst-case prior dominates the estimate.
PRIOR_WEIGHT = 0.01
# The measured shapes' fraction of the total weight. They carry fine detail, but also the noise.
MEASURED_WEIGHT = 0.2
# The standard deviation of a synthetic size's logarithm around a measured one.
JITTER_STD = 0.4


class TrainingSet(NamedTuple):
    """Measured and synthetic shapes, their weights, and each configuration's log of time over the best time."""

    shapes: NDArray[np.int64]
    weights: Matrix
    losses: Matrix


def build_training_set(timings: Timings, seed: int) -> TrainingSet:
    from sklearn.ensemble import ExtraTreesRegressor
    from sklearn.utils.extmath import randomized_svd

    log_times = np.log(timings.seconds)
    is_measured = np.isfinite(log_times)
    features = _compute_log_features(timings.shapes)
    # A sparser table needs larger leaves, so that each still sees a configuration about twice.
    leaf_size = min(round(2 / is_measured.mean()), 8, 1 + len(log_times) // 20)
    forest = ExtraTreesRegressor(FOREST_SIZE, min_samples_leaf=leaf_size, max_features=0.7, random_state=seed)
    # The initial estimate gives each configuration the same loss on every shape.
    estimate = np.zeros_like(log_times)
    for _ in range(10):
        estimate[:] = np.nanmean(_center_log_times(log_times, estimate), axis=0)
    for _ in range(1 if is_measured.all() else 3):
        losses = subtract_row_minimum(np.where(is_measured, _center_log_times(log_times, estimate), estimate))
        capped = np.minimum(losses, MAX_LOSS)
        left_vectors, singular_values, _ = randomized_svd(
            capped - capped.mean(axis=0), SVD_RANK, random_state=seed
        )
        forest.fit(
            features, np.squeeze(left_vectors * singular_values, axis=1 if len(singular_values) == 1 else ())
        )
        estimate = _smooth_losses(_compute_proximity(forest, features, features), losses, is_measured)
    losses = subtract_row_minimum(np.where(is_measured, _center_log_times(log_times, estimate), estimate))
    synthetic_shapes = _sample_synthetic_shapes(timings.shapes, np.random.default_rng(seed))
    synthetic_losses = _smooth_losses(
        _compute_proximity(forest, _compute_log_features(synthetic_shapes), features), losses, is_measured
    )
    weights = np.repeat(
        [MEASURED_WEIGHT / len(log_times), (1 - MEASURED_WEIGHT) / SYNTHETIC_COUNT],
        [len(log_times), SYNTHETIC_COUNT],
    )
    return TrainingSet(
        np.vstack([timings.shapes, synthetic_shapes]),
        weights,
        subtract_row_minimum(np.vstack([losses, synthetic_losses])),
    )


def _compute_log_features(shapes: NDArray[np.int64]) -> Matrix:
    return np.log(np.column_stack(list(feature_values(*shapes.T).values())), dtype=np.float64)


def subtract_row_minimum(log_times: Matrix) -> Matrix:
    """Subtract the minimum of each row of `log_times` from that row."""
    return np.asarray(log_times - log_times.min(axis=1, keepdims=True))


def _center_log_times(log_times: Matrix, estimate: Matrix) -> Matrix:
    """Subtract each shape's mean offset from `estimate`. The minimum is unsuitable: the best may be unmeasured."""
    return np.subtract(log_times, np.nanmean(log_times - estimate, axis=1, keepdims=True))


def _compute_proximity(forest: Any, queries: Matrix, samples: Matrix) -> Any:
    """Return a sparse matrix of how often each of `queries` shares a leaf with each of `samples`. Rows sum to 1."""
    from sklearn.preprocessing import OneHotEncoder, normalize

    encoder = OneHotEncoder()
    members = normalize(encoder.fit_transform(forest.apply(samples)), "l1", axis=0)
    return encoder.transform(forest.apply(queries)) @ members.T / FOREST_SIZE


def _smooth_losses(proximity: Any, losses: Matrix, is_measured: NDArray[np.bool_]) -> Matrix:
    """Return each configuration's mean loss over the neighbors on which it was measured."""
    measured_losses = np.where(is_measured, losses, 0)
    support = proximity @ is_measured.astype(np.float64)
    prior_weight = PRIOR_WEIGHT * (1 - support)
    prior_losses = np.maximum(proximity @ measured_losses.max(axis=1, keepdims=True), MAX_LOSS)
    return np.asarray((proximity @ measured_losses + prior_weight * prior_losses) / (support + prior_weight))


def _sample_synthetic_shapes(shapes: NDArray[np.int64], rng: np.random.Generator) -> NDArray[np.int64]:
    """Sample shapes around the measured `shapes`, clipped to their range."""
    centers = shapes[rng.integers(len(shapes), size=SYNTHETIC_COUNT)]
    jittered = np.rint(centers * np.exp(rng.normal(0, JITTER_STD, centers.shape)))
    return np.asarray(jittered.clip(shapes.min(axis=0), shapes.max(axis=0)), np.int64)
