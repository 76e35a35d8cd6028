"""The first release's commands, flags, metrics, Python names and wire names are all still here."""

import json

from tests.release import surface


def test_all_that_the_release_named_is_kept_and_nothing_more_is_required(release):
    then, now = json.loads(release.python(surface.__file__).stdout), surface.surface()
    assert {
        "flag embank-server serve --max-queued-bytes",
        "flag embank tables --token-file",
        "metric embank_shard_up of RouterMetrics",
        "parameter min_version of embank.Client.lookup",
        "name embank_kernels.EmbeddingBags",
        "field embank.v1.TableInfo.generation",
    } <= then.keys()
    kept = {key: value for key, value in then.items() if not key.startswith("required: ")}
    assert {key: now.get(key, "gone") for key in kept} == kept

    def existed(key):
        owner = key.rpartition(" of ")[2]
        command = key.removeprefix("required: ").partition(" -")[0]
        return f"name {owner}" in then or f"command {command}" in then

    assert not [key for key in now.keys() - then if key.startswith("required: ") and existed(key)]
