"""What a ranking service does: have Embank pool a user's history and search all movies."""

from collections.abc import Sequence

import numpy as np

from embank import Bag, Client, Feature, Quantized
from examples.movielens import model
from examples.movielens.data import MovieLens
from examples.movielens.quality import TOP


def retrieve(client: Client, data: MovieLens, users: Sequence[int], prefix: str = "") -> np.ndarray:
    """[users, TOP]: the best of all movies outside each user's history, from one call."""
    histories, weights = _recent(data, users)
    top = client.search(
        f"{prefix}candidates",
        query=Bag(f"{prefix}movies", histories, weights=weights),
        top_k=TOP,
        exclude=[data.movie_ids[data.histories[user]] for user in users],
    )
    return np.searchsorted(data.movie_ids, top.ids)


def rank_in_caller(client: Client, data: MovieLens, dtype: str) -> tuple[np.ndarray, int]:
    """As a model does that takes the embeddings themselves: [users, TOP], and the reply's bytes."""
    histories, weights = _recent(data, [*data.histories])
    features = [
        Feature("user", "fp32/movies", weighted=True),
        Feature("movies", "fp32/candidates", "jagged", shared=True),
    ]
    inputs = {"user": histories, "movies": data.movie_ids[None]}
    reply = client.lookup(features, inputs, weights={"user": weights}, dtype=dtype)
    (users, user_bytes), (movies, movie_bytes) = map(_received, reply.values())
    scores = users @ movies.T
    for own, seen in zip(scores, data.histories.values(), strict=True):
        own[seen] = -np.inf
    best = np.argpartition(-scores, TOP)[:, :TOP]
    order = np.argsort(-np.take_along_axis(scores, best, axis=1))
    return np.take_along_axis(best, order, axis=1), user_bytes + movie_bytes


def _recent(data: MovieLens, users: Sequence[int]) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The ids and the weights of each user's history."""
    histories = [data.movie_ids[data.histories[user][-model.HISTORY :]] for user in users]
    return histories, [model.RECENCY[-len(history) :] for history in histories]


def _received(rows: np.ndarray | Quantized) -> tuple[np.ndarray, int]:
    if not isinstance(rows, Quantized):
        return rows.astype(np.float32), rows.nbytes
    parts = rows.codes, rows.scales, rows.biases
    return rows.dequantize(), sum(part.nbytes for part in parts if part is not None)
