"""A table's ticks stay few, and date each write late, but not by much."""

import random
from dataclasses import replace

import pytest

from embank_kernels.formats import FP32
from embank_server.store.expiry.timeline import _thinned, extended
from embank_server.store.log.commits import TableEntry, Tick
from embank_server.store.log.history import DAY_S

ENTRY = TableEntry("t", FP32, 1, True, 1, (), 1, 0.0)


@pytest.mark.parametrize(("after_s", "days"), [(None, 365), (30 * DAY_S, 30)])
def test_a_steady_stream_of_writes(after_s, days):
    chance, entry = random.Random(0), replace(ENTRY, expire_after_s=after_s)
    moments = sorted(chance.uniform(0, days * DAY_S) for _ in range(2000))
    ticks, numbers = (), []
    for count, moment in enumerate(moments):
        ticks = extended(entry, ticks, Tick(0, moment, "boot", moment, None))
        numbers.append(ticks[-1].number)
        if after_s is None and count % 10 == 0:
            ticks = _thinned(ticks)
    assert len(ticks) <= 64
    for moment, number in zip(moments, numbers, strict=True):
        late_s = next(each.wall for each in ticks if each.number >= number) - moment
        assert 0 <= late_s <= (after_s / 32 if after_s else max(3600, (moments[-1] - moment) / 4))
