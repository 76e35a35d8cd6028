"""Ranking quality on the held-out ratings."""

import numpy as np

from examples.movielens.data import MovieLens

TOP = 10


def unseen(data: MovieLens) -> dict[int, np.ndarray]:
    """The movies outside each user's history, the most popular first."""
    movies = np.argsort(-data.popularity(), kind="stable")
    return {user: movies[~np.isin(movies, seen)] for user, seen in data.histories.items()}


def overlap(tops: np.ndarray, others: np.ndarray) -> np.ndarray:
    """[users, TOP]: whether each movie is among the same user's `others`."""
    return (tops[:, :, None] == others[:, None, :]).any(axis=2)


def recall_and_ndcg(data: MovieLens, tops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each user's."""
    held_out = np.stack([*data.held_out.values()])
    hits = overlap(tops, held_out)
    gains = 1 / np.log2(np.arange(TOP) + 2)
    return hits.sum(axis=1) / held_out.shape[1], hits @ gains / gains[: held_out.shape[1]].sum()
