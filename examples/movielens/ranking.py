"""What a ranking service does: have Embank pool a user's history and score the candidates."""

from collections.abc import Sequence

import numpy as np

from embank import Bag, Client
from examples.movielens import model
from examples.movielens.data import MovieLens
from examples.movielens.quality import TOP


def rank(
    client: Client,
    data: MovieLens,
    users: Sequence[int],
    candidates: Sequence[np.ndarray],
    prefix: str = "",
) -> np.ndarray:
    """[users, TOP]: the best of each user's candidates, best first, from one call."""
    histories = [data.movie_ids[data.histories[user][-model.HISTORY :]] for user in users]
    weights = [model.RECENCY[-len(history) :] for history in histories]
    top = client.score(
        f"{prefix}candidates",
        [data.movie_ids[own] for own in candidates],
        query=Bag(f"{prefix}movies", histories, weights=weights),
        top_k=TOP,
    )

    return np.searchsorted(data.movie_ids, top.ids)
