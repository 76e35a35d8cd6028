import numpy as np

from embank_server.engine.devices.cuda import hot_rows


def simulate(rows, rounds, samples):
    """With room for a tenth of the rows: the best hit rate possible on Zipf ids, and that after
    each round, before and after the hot set moves to other rows."""
    rng, room = np.random.default_rng(0), rows // 10
    odds = np.arange(1, rows + 1) ** -1.05
    odds /= odds.sum()
    counts, rates = {}, []
    for shifted in rng.permutation(odds), rng.permutation(odds):
        for _ in range(rounds):
            sample = hot_rows.sample_of(rng.choice(rows, samples, p=shifted), row_bytes=1)
            counts = hot_rows.recounted(counts, {"table": sample}, room)
            rates.append(shifted[hot_rows.hottest(counts, room)["table"].ids].sum())
    return odds[:room].sum(), rates[:rounds], rates[rounds:]


def test_the_hit_rate_comes_within_three_points_of_the_best_before_and_after_a_shift():
    best, before, after = simulate(rows=20_000, rounds=20, samples=10_000)
    assert after[0] < best - 0.03, "the shift must hurt"
    assert min(before[-1], after[-1]) > best - 0.03


def test_room_goes_to_the_most_hits_for_each_byte_and_memory_is_bounded():
    samples = {
        "wide": hot_rows.sample_of(np.array([1] * 30 + [2] * 9), 100),
        "narrow": hot_rows.sample_of(np.array([5] * 4 + [6] * 2 + list(range(10, 999))), 10),
    }
    counts = hot_rows.recounted({}, samples, 120)
    assert sum(len(each.ids) * each.row_bytes for each in counts.values()) <= 6 * 120
    chosen = {name: each.ids.tolist() for name, each in hot_rows.hottest(counts, 120).items()}
    assert chosen == {"wide": [1], "narrow": [5, 6]}
