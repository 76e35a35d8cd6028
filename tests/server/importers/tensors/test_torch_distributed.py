import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

# Two real ranks, which meet through a file. They are forked, to import torch only once.
SAVE = """
import os, sys, torch, torch.distributed as dist, torch.distributed.checkpoint as checkpoint
from torch.distributed._shard.sharded_tensor import Shard, init_from_local_shards
from torch.distributed.tensor import DTensor, Shard as Split, init_device_mesh

folder = sys.argv[1]
child = os.fork()
rank = int(child == 0)
dist.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=2)
mesh = init_device_mesh("cpu", (2,))
whole = torch.arange(240.0).reshape(40, 6)
top, bottom = (0, 13, 40)[rank : rank + 2]
shard = Shard.from_tensor_and_offsets(whole[top:bottom], [top, 0], rank)
state = {
    "ebc.embedding_bags.by_rows.weight": init_from_local_shards([shard], 40, 6),
    "ebc.embedding_bags.by_columns.weight": DTensor.from_local(
        whole.bfloat16().chunk(2, 1)[rank], mesh, [Split(1)]
    ),
    "ebc.embedding_bags.replicated.weight": whole.T.contiguous().T,
    "top.weight": torch.ones(3, 3),
}
beside = {"step": 7, "names": ["b", "a", "c"], "vocabulary": dict(a=0, b=1, c=2)}
checkpoint.save({"model": state, **beside}, checkpoint_id=f"{folder}/checkpoint")
if rank == 0:
    torch.save(state, f"{folder}/rank0.pt")
dist.barrier()
os._exit(child and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    subprocess.run([sys.executable, "-c", SAVE, folder], check=True, env=os.environ | loopback)
    return folder / "checkpoint"


def test_shards_are_put_together_but_only_when_trusted_and_whole(importer, checkpoint):
    assert "--allow-pickle" in importer.refuses(checkpoint)

    importer.output(checkpoint, "--allow-pickle")
    tables = importer.tables()
    formats = {name: table.format for name, table in tables.items()}
    assert formats == {"by_rows": "fp32", "by_columns": "bf16", "replicated": "fp32"}
    for table in tables.values():
        table.assert_holds(torch.arange(240.0).reshape(40, 6))

    shutil.copytree(checkpoint, "broken")
    os.truncate("broken/__1_0.distcp", 100)
    assert "__1_0.distcp is cut off" in importer.refuses("broken", "--allow-pickle", "--replace")
    Path("broken/__1_0.distcp").unlink()
    assert "gather the files of every rank" in importer.refuses("broken", "--allow-pickle")


@pytest.mark.parametrize("table", ["by_rows", "by_columns"])
def test_a_ranks_share_is_refused_with_the_way_that_works(importer, checkpoint, table):
    error = importer.refuses(checkpoint.with_name("rank0.pt"), "--tensor", table)
    assert "one rank's share" in error and "torch.distributed.checkpoint.save" in error
    assert "import its folder" in importer.refuses(checkpoint / "__0_0.distcp")


def test_ids_that_are_no_tensor_are_not_overlooked(importer, checkpoint):
    flags = "--allow-pickle", "--tensor", "model.top.weight"
    error = importer.refuses(checkpoint, *flags)
    assert "vocabulary" in error and "--keys-tensor names" in error
    importer.one(checkpoint, *flags, "--keys-tensor", "names").assert_holds(torch.ones(3, 3), "bac")
