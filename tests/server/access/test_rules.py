"""The access file, its globs and the queue, without a server."""

import hashlib
import itertools
import random
from fnmatch import fnmatchcase

import pytest

from embank_server.access.callers import Callers
from embank_server.access.file import MAX_CALLERS, MAX_FILE_BYTES, parse
from embank_server.access.globs import covers
from embank_server.access.rights import Rights
from embank_server.errors import CannotServe, Refusal
from tests.server.access.files import caller, digest, replace

ADS, SEARCH = caller("ads"), caller("search")


@pytest.mark.parametrize(
    ("rest", "cause", "accepted"),
    [
        (caller("b", token_sha256=["b-secret"]), "as 64 hex digits", "ads search"),
        (caller("b", token_sha256=digest("b")), "must be a list", "ads search"),
        ('[[caller]]\nname = "b"\n', "token_sha256 must list", "ads search"),
        (caller("b", reads=["*"]), "'reads' is not one of", "ads search"),
        (caller("b", read="b/*"), "read must be a list of strings", "ads search"),
        (caller("b", write=[""]), "has 0 bytes", "ads search"),
        (caller('b"\n'), "name must be", "ads search"),
        *((caller("b", share=bad), "share must be", "ads search") for bad in (0, True, "2", 1e9)),
        (caller("b") + "share = nan\n", "share must be", "ads search"),
        (caller("b").replace("caller", "callers"), "'callers' is not known", "ads search"),
        (caller("ads", token_sha256=[]), "two callers are named 'ads'", "search"),
        (caller("b", token_sha256=[digest("ads-secret").upper()]), "another has too", "search"),
        (caller("b") + "share = \n", "not TOML", "ads"),
        (caller("b").replace("]]", "]"), "not TOML", "ads"),
        (caller("b").replace('*"]', '*"'), "not TOML", "ads"),
        (caller("b") + "share = " + "[" * 5000, "not TOML", "ads"),
        # Attempts to comment callers out must not leave them alive.
        (caller("b") + f'"""\n{caller("c")}{caller("d")}"""\n', "not TOML", "ads"),
        (caller("b") + f"/*\n{caller('c')}{caller('d')}*/\n", "not TOML", "ads"),
        ("#" * MAX_FILE_BYTES + "\n", "has over", ""),
        ("[[caller]]\n" * MAX_CALLERS, "the limit is", ""),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_named_and_only_callers_beyond_doubt_remain(rest, cause, accepted):
    entries, problems = parse((ADS + rest + SEARCH).encode())
    assert cause in problems[0] and "secret" not in str(problems)
    assert [entry.name for entry in entries] == accepted.split()


@pytest.mark.parametrize("text", ["", "# nobody\n", ADS.replace("[[caller]]", "[caller]")])
def test_a_file_without_callers_does_not_start(tmp_path, text):
    with pytest.raises(CannotServe, match=r"access\.toml: .*caller"):
        Callers(replace(tmp_path / "access.toml", text))


def test_a_number_never_passes_to_another_name_and_a_broken_file_counts_the_second_time(tmp_path):
    callers = Callers(path := replace(tmp_path / "access.toml", "\ufeff", ADS, SEARCH))
    search = callers.rights(2)
    replace(path, caller("feed", share=4), caller("search", share=2))
    assert callers.reread() and not callers.reread()
    assert callers.names == {2: "search", 3: "feed"} and callers.rights(2) is search
    assert callers.shares[3] == 2 * callers.shares[2] == 2
    with pytest.raises(Refusal, match="not known"):
        callers.rights(1)

    for half_written in "", "[[cal":  # However often it changes.
        assert callers.names
        path.write_text(half_written)
        callers.reread()
    assert not callers.names and not callers.by_digest and callers.problems
    replace(path, ADS)
    assert callers.reread() and callers.names == {1: "ads"} and not callers.problems
    path.unlink()
    assert not callers.reread() and callers.reread() and not callers.by_digest


def test_a_covered_glob_matches_no_other_name():
    rng, covered = random.Random(0), 0
    names = ["".join(each) for size in range(5) for each in itertools.product("ab[]!", repeat=size)]
    parts = [*"ab**??[]!", "[ab]", "[!a]", "[]a]", "[a-b]", "[!]]", "[*]"]
    for _ in range(4000):
        outer, inner = ("".join(rng.choices(parts, k=rng.randint(1, 4))) for _ in range(2))
        assert covers(outer, outer)
        if covers(outer, inner) and outer.strip("*"):
            covered += 1
            assert all(fnmatchcase(n, outer) for n in names if fnmatchcase(n, inner)), (
                outer,
                inner,
            )
    assert covered > 100


def test_an_erasure_stays_within_one_write_glob():
    rights = Rights("ads", ["*"], ["ads/*", "*/clicks", "day?", "x[12]"])
    for glob in (
        "ads/*",
        "ads/*/users",
        "ads/[ab]?",
        "*/clicks",
        "t?e/clicks",
        "day1",
        "x1",
        "x[12]",
    ):
        rights.check_erasure(glob)
    for glob in "*", "*/users", "ads*", "ad?/*", "[a]ds*", "day*", "x?", "x[123]", "day[12]":
        with pytest.raises(Refusal, match="may not write"):
            rights.check_erasure(glob)


def test_token_files_are_two_callers_that_reach_every_table(tmp_path):
    def may_write(token):
        number = callers.by_digest.get(hashlib.sha256(token).digest())
        return number and callers.rights(number).writes_all

    readers, writers = replace(tmp_path / "r", "r\nboth"), replace(tmp_path / "w", "w\nboth")
    callers = Callers(None, readers, writers)
    assert list(map(may_write, [b"r", b"w", b"both", b"x"])) == [False, True, True, None]
    assert not (callers.names or callers.shares) and not Callers(None, None, writers).guards_reads
    writers.unlink()
    assert not callers.reread() and callers.reread() and callers.problems
    assert list(map(may_write, [b"r", b"w", b"both"])) == [False, None, False]
