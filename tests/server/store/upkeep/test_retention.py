"""The choice of versions to keep, on histories that are written down. No clock is read."""

from itertools import pairwise

import pytest

from embank_server.store.erasure.pending import sweep_due_at
from embank_server.store.log.history import DAY_S, History, Retention
from embank_server.store.upkeep.retention import Version, choose


def kept_at(now, commits, keep=Retention()):  # noqa: B008
    """Those of the (number, action, time) that stay."""
    versions = [Version(*commit, now - commit[2], {}) for commit in commits]
    history = choose(versions, keep)
    return [commit for commit in commits if history.keeps(commit[0])]


def numbers_at(now, actions_by_time, **keep):
    commits = [(n, action, time) for n, (time, action) in enumerate(actions_by_time.items(), 1)]
    return [number for number, _, _ in kept_at(now, commits, Retention(**keep))]


def stream(days, upsert_s, upserts_per_compaction, keep):
    """What is kept after each compaction and its pruning."""
    commits = [(1, "import", 0)]
    for number in range(2, int(days * DAY_S / upsert_s)):
        is_compaction = number % upserts_per_compaction == 0
        commits.append((number, "compact" if is_compaction else "upsert", now := number * upsert_s))
        if is_compaction:
            commits = kept_at(now, commits, keep)
            yield now, list(commits)


@pytest.mark.parametrize(("days", "upsert_s", "between"), [(0.5, 7, 2), (9, 100, 3), (9, 60, 90)])
def test_a_stream_leaves_few_points_that_cover_the_whole_retention(days, upsert_s, between):
    for now, commits in stream(days, upsert_s, between, Retention()):
        assert len(commits) <= 3 * between + 32
        assert now - 8.1 * DAY_S < commits[0][2] <= max(0, now - 7 * DAY_S)
        for (_, _, earlier), (_, _, later) in pairwise(commits):
            assert later - earlier <= max(2 * upsert_s, 120, 2 * (now - later))
            assert later - earlier <= 2 * DAY_S
    assert sum(action == "upsert" for _, action, _ in commits) <= 2 * between + 4


def test_points_can_be_further_apart():
    *_, (_, commits) = stream(9, 600, 2, Retention(spacing_s=DAY_S))
    assert 7 <= len(commits) - 5 <= 8


def test_a_version_that_stood_for_long_outlasts_the_stream_that_followed():
    quiet = {0: "import", 10: "upsert", 20: "compact", 30: "upsert"}
    bad = {3 * DAY_S + second: "compact" for second in range(6)}
    assert numbers_at(3 * DAY_S + 6, quiet | bad) == [1, 3, 4, 8, 9, 10]


def test_days_count_from_when_a_version_was_superseded():
    history = {0: "import"} | {10 * DAY_S + second: "compact" for second in range(5)}
    assert numbers_at(10 * DAY_S + 5, history) == [1, 4, 5, 6]
    assert numbers_at(17 * DAY_S - 1, history) == [1, 4, 5, 6]
    assert numbers_at(17 * DAY_S + 5, history) == [6]
    assert numbers_at(10 * DAY_S + 5, history, days=0) == [6]


def test_both_sides_of_a_rollout_stay():
    actions = "import upsert compact upsert drop upsert compact upsert rollback compact compact"
    assert numbers_at(11, dict(enumerate(actions.split())), compactions=1) == [1, 4, 5, 8, 9, 11]


def test_overdue_erased_rows_and_surplus_imports_end_a_version_early():
    def imports(*erasure_ages_s):
        return [
            Version(number, "import", number, 5 * DAY_S, {"t": number}, age_s)
            for number, age_s in enumerate(erasure_ages_s, 1)
        ]

    assert choose(imports(0, 6.1 * DAY_S, 5.9 * DAY_S, 0), Retention()) == History(3, (1,))
    assert choose(imports(0, 0, 0, 0), Retention(imports=2)) == History(3, ())


@pytest.mark.parametrize(("days", "left_days"), [(7, 5), (10, 7)])
def test_what_an_erasure_leaves_of_the_history(days, left_days):
    """The worst off is the last version before the sweep."""
    keep = Retention(days=days)
    swept_s = sweep_due_at(0, keep, now=0)

    def is_kept(age_s):
        last = Version(1, "import", 0, swept_s + age_s, {}, erasure_age_s=swept_s + age_s)
        return choose([last, Version(2, "compact", swept_s, age_s, {})], keep).keeps(1)

    assert is_kept(left_days * DAY_S - 1) and not is_kept(days * DAY_S - swept_s - 3600)
