import asyncio
import sys
from types import SimpleNamespace

import pytest

from embank_server.rpc.schema_cache import SchemaCache


def compile_all(cache, asks):
    """Each ask has a caller, a connection and a schema. Returns the schemas as they compiled."""
    order = []

    def ask(caller, connection, schema):
        asker = SimpleNamespace(caller=caller, connection_id=connection)
        return cache.compiled((schema,), lambda: order.append(schema) or schema.upper(), asker)

    async def ask_all():
        return await asyncio.gather(*(ask(*each) for each in asks))

    assert asyncio.run(ask_all()) == [schema.upper() for *_, schema in asks]
    return order


def test_memory_is_the_limit_and_what_is_in_use_stays():
    cache = SchemaCache(2000 * 10, lambda _: 6)  # A schema's own 4 bytes count too.
    schemas = [b"%04d" % number for number in range(2001)]
    compile_all(cache, [(0, 0, each) for each in schemas[:2000]])
    assert cache.get((schemas[0],))
    compile_all(cache, [(0, 0, schemas[2000])])
    assert [each for each in schemas if not cache.get((each,))] == [schemas[1]]


def test_a_plan_larger_than_the_cache_is_kept_until_the_next():
    cache = SchemaCache(10, lambda _: 100)
    compile_all(cache, [(0, 0, b"a"), (0, 0, b"b")])
    assert (cache.get((b"a",)), cache.get((b"b",))) == (None, b"B")


def test_a_schema_compiles_once_however_many_wait_for_it():
    asks = [(caller, connection, b"a") for caller in range(3) for connection in range(3)]
    assert compile_all(SchemaCache(100, len), asks) == [b"a"]


@pytest.mark.parametrize(
    ("other", "place"), [((1, 0), 1), ((0, 9), 3)], ids=["caller", "connection"]
)
def test_another_does_not_wait_for_all_of_a_flood(other, place):
    flood = [(0, number % 3, b"%d" % number) for number in range(30)]
    usual_s = sys.getswitchinterval()
    assert compile_all(SchemaCache(1000, len), [*flood, (*other, b"x")]).index(b"x") == place
    assert sys.getswitchinterval() == pytest.approx(usual_s, abs=1e-5)
