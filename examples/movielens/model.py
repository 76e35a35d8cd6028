"""A small two-tower model, whose only parameters are two embedding tables.

A user is a sum of the movies in their history, with the recent ones counting most. A candidate is
its movie plus the mean of its genres. The score is the dot product of the two.
"""

import numpy as np
import torch
from torch.nn.functional import cross_entropy, embedding, embedding_bag

from examples.movielens.data import MovieLens

DIM = 64
HISTORY = 50
DECAY = 0.85
# The weight of each place in a history that is padded on the left.
RECENCY = (1 - DECAY) * DECAY ** np.arange(HISTORY, dtype=np.float32)[::-1]

# Chosen on a second split, inside the training ratings.
STEPS = 300
BATCH = 512
NEGATIVES = 512
LEARNING_RATE = 0.03
WEIGHT_DECAY = 0.1


def candidates(data: MovieLens, embeddings: dict[str, np.ndarray]) -> np.ndarray:
    """Each movie as a candidate. That depends on no user, so it is worked out before serving."""
    genres = [embeddings["genres"][its_genres].mean(axis=0) for its_genres in data.genres]
    return embeddings["movies"] + np.stack(genres)


def fit(data: MovieLens) -> dict[str, np.ndarray]:
    """Learns to tell each user's next movie from random ones. Never sees a held-out rating."""
    torch.manual_seed(0)
    torch.set_num_threads(1)  # The steps are too small to share out.
    movies = (0.05 * torch.randn(len(data.movie_ids), DIM)).requires_grad_()
    genres = (0.05 * torch.randn(len(data.genre_names), DIM)).requires_grad_()
    genre_shares = torch.zeros(len(movies), len(genres))
    for shares, its_genres in zip(genre_shares.numpy(), data.genres, strict=True):
        shares[its_genres] = 1 / len(its_genres)
    windows, chances = _windows(data)
    recency = torch.from_numpy(RECENCY)

    optimizer = torch.optim.AdamW(
        [movies, genres], LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True
    )
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
    for batch in torch.multinomial(chances, STEPS * BATCH, replacement=True).split(BATCH):
        history, watched = windows[batch, :-1], windows[batch, -1]
        users = embedding_bag(
            history.clamp(min=0), movies, mode="sum", per_sample_weights=recency * (history >= 0)
        )
        drawn = torch.cat([watched, torch.randint(len(movies), (NEGATIVES,))])
        right, wrong = (embedding(drawn, movies) + genre_shares[drawn] @ genres).split(
            [BATCH, NEGATIVES]
        )
        logits = torch.cat([(users * right).sum(1, keepdim=True), users @ wrong.T], dim=1)
        optimizer.zero_grad()
        cross_entropy(logits, torch.zeros_like(watched)).backward()
        optimizer.step()
        schedule.step()
    return {"movies": movies.detach().numpy(), "genres": genres.detach().numpy()}


def _windows(data: MovieLens) -> tuple[torch.Tensor, torch.Tensor]:
    """Every viewing with the HISTORY before it, padded with -1, and its chance to be trained on."""
    windows, chances = [], []
    for history in data.histories.values():
        padded = torch.tensor(np.pad(history, (HISTORY - 1, 0), constant_values=-1))
        windows.append(padded.unfold(0, HISTORY + 1, 1))
        # A few users have rated thousands of movies, and would drown out the rest.
        chances.append(torch.full((len(history) - 1,), len(history) ** -0.5))
    return torch.cat(windows), torch.cat(chances)
