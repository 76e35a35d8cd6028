"""For the release to run: makes every kind of call through its SDK, and prints the answers."""

import asyncio
import json
import sys

import numpy as np

from embank import AsyncClient, Client, EmbankError, Feature

FEATURES = [
    Feature("keyed", missing="zero"),
    Feature("uint8", output="mean"),
    Feature("uint4", output="jagged"),
    Feature("fp8_e4m3", output="padded", max_length=3, side="left"),
]
INPUTS = {feature.name: [[0, 2], [], [1]] for feature in FEATURES} | {"keyed": [[7, -1], [], [2]]}


def values(reply):
    return {name: reply[name].tolist() for name in INPUTS} | {"version": reply.version}


def refusal(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except EmbankError as error:
        return [type(error).__name__, error.code.name, error.reason]
    raise AssertionError("it was not refused")


def reads(client):
    tables = client.tables().values()
    return {
        "tables": [[t.name, t.format, t.dim, t.rows, t.keyed, t.generation] for t in tables],
        "lookup": values(client.lookup(FEATURES, INPUTS)),
        "half": values(client.lookup(FEATURES, INPUTS, dtype="fp16")),
        "no table": refusal(client.rows, "none", [0]),
        "no id": refusal(client.rows, "keyed", [7]),
        "stale": refusal(client.upsert, delete={"keyed": [1]}, if_generation={"keyed": 9}),
    }


async def look_up(address, stream):
    async with AsyncClient(address, stream=stream, timeout_s=60) as client:
        return values(await client.lookup(FEATURES, INPUTS))


def answers(address):
    found = {}
    for stream in False, True:
        with Client(address, stream=stream, timeout_s=60) as client:
            found[f"stream={stream}"] = reads(client)
        found[f"asyncio, stream={stream}"] = asyncio.run(look_up(address, stream))
    with Client(address, timeout_s=60) as client:
        rows = np.arange(10, dtype=np.float32).reshape(2, 5)
        found["convert"] = client.convert(rows, "uint4").dequantize().tolist()
        found["pad"] = client.pad(rows, [2, 0], 3, pad_value=-1)[0].tolist()
        found["rebatch"] = [each.tolist() for each in client.rebatch([1, 2, 3], [1, 2], [1, 1])]
        found["upsert"] = client.upsert({"fp32": ([1, 2], rows)}, delete={"keyed": [2]})
        found["written"] = client.rows("fp32", [1, 2]).tolist()
    return found


if __name__ == "__main__":
    print(json.dumps(answers(sys.argv[1])))
