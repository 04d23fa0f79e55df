"""Adjusting a few of a cluster's figures until predictions meet measurements."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from shardwright._plan.clusters import Cluster

# Besides those of the device and the software: a level of the network, and one of its figures.
Figure = str | tuple[int, str]


def scaled(cluster: Cluster, factors: Mapping[Figure, float]) -> Cluster:
    def figures(own: Mapping[str, float]) -> dict[str, float]:
        return {
            name: value * factors[name] if name in factors else value for name, value in own.items()
        }

    levels = tuple(
        level._replace(
            latency_seconds=level.latency_seconds * factors.get((index, "latency_seconds"), 1),
            bytes_per_second=level.bytes_per_second * factors.get((index, "bytes_per_second"), 1),
        )
        for index, level in enumerate(cluster.network)
    )
    software = figures(cluster.software)
    software["overlap"] = min(software["overlap"], 1)
    return replace(cluster, device=figures(cluster.device), network=levels, software=software)


def fitted(
    cluster: Cluster,
    doubts: Mapping[Figure, float],
    predict: Callable[[Cluster], Sequence[float]],
    measured: Sequence[float],
    noise: float = 0.03,
    rounds: int = 12,
) -> Cluster:
    """Fits the cluster's figures to measurements, by Gauss-Newton steps on their logarithms.

    `doubts` says by about what factor each figure may be off, and `noise` by what share each
    measurement may be.
    """
    pulls = np.diag([noise / np.log(doubt) for doubt in doubts.values()])

    def cluster_at(point: np.ndarray) -> Cluster:
        return scaled(cluster, dict(zip(doubts, np.exp(point).tolist(), strict=True)))

    def errors_at(point: np.ndarray) -> np.ndarray:
        errors = np.log(np.divide(predict(cluster_at(point)), measured))
        # One disturbed measurement must not drag all figures along.
        return np.concatenate([errors / (1 + (errors / 0.05) ** 2) ** 0.25, pulls @ point])

    point = np.zeros(len(doubts))
    errors = errors_at(point)
    for _ in range(rounds):
        slopes = np.stack(
            [(errors_at(point + step) - errors) / 0.02 for step in 0.02 * np.eye(len(point))],
            axis=1,
        )
        change = np.clip(np.linalg.lstsq(slopes, -errors, rcond=None)[0], -1, 1)
        trials = (
            (trial, errors_at(trial))
            for trial in (point + change * share for share in (1, 0.5, 0.2))
        )
        better = next(
            (trial for trial in trials if trial[1] @ trial[1] < 0.999 * (errors @ errors)), None
        )
        if better is None:
            break
        point, errors = better
    return cluster_at(point)
