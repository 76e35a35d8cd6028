"""The programs in the last release's manual run on today's code, but for what CHANGELOG.md says."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch
import trustme

from embank_server import Table, publish
from embank_server.monitoring.metrics import RouterMetrics, ServerMetrics
from embank_server.store.reader import Store
from harness.servers import ROOT, wait_until
from harness.tools import missing
from tests.support.manual import PROGRAMS, Shell

RELEASE = "3f4ad17"  # 0.2.0
ROWS = np.random.default_rng(0).standard_normal((1030, 64), np.float32)
SERVE = "embank-server serve store"


def git(*arguments):
    ran = subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, encoding="utf-8")
    if ran.returncode:
        missing(f"commit {RELEASE}, which a shallow clone lacks,")
    return ran.stdout


def blocks(page):
    return re.findall(r"```(\w+)\n(.*?)```", git("show", f"{RELEASE}:{page}"), re.DOTALL)


def files_to_import():
    ids = np.arange(len(ROWS))
    for name, array in {"movies": ROWS, "movie_ids": ids, "genres": ROWS, "items": ROWS}.items():
        np.save(name, array)
    np.savez("items.npz", vectors=ROWS, ids=ids)
    safetensors.numpy.save_file({"towers.user.weight": ROWS}, "model.safetensors")
    packed = torch.zeros((3, 80), dtype=torch.uint8)
    torch.save({"sparse.embedding_bags.ads.weight": packed}, "quantized.pt")
    pd.DataFrame({"user": ids, "vector": list(ROWS)}).to_parquet("users.parquet")


def movies():
    publish("store", {"movies": Table(ROWS, range(1030), "uint8"), "genres": Table(ROWS[:20])})


def teams():
    names = "ads/users", "common/places", "search/documents"
    publish("store", {name: Table(ROWS[:9, :2]) for name in names})


def secrets():
    identity = (authority := trustme.CA()).issue_cert("localhost")
    authority.cert_pem.write_to_path("ca.crt")
    identity.cert_chain_pems[0].write_to_path("server.crt")
    identity.private_key_pem.write_to_path("server.key")
    for name, token in {"readers.txt": "r", "writers.txt": "w", "token.txt": "r"}.items():
        Path(name).write_text(token)


# What each page takes for granted: files, and commands that have been run.
PAGES = {
    "docs/store.md": [],
    "docs/updates.md": [],
    "docs/erasure.md": [],
    "README.md": [files_to_import],
    "docs/bench.md": [movies, SERVE],
    "docs/cluster.md": [movies, files_to_import],
    "docs/import.md": [files_to_import],
    "docs/kernels.md": [],
    "docs/models.md": [],
    "docs/operations.md": [movies, secrets],
    "docs/sdk.md": [movies, SERVE],
    "docs/teams.md": [teams],
    "docs/training.md": [],
}
# The file that a page's block in another language stands for.
FILES = {
    ("docs/bench.md", "json"): "requests.jsonl",
    ("docs/import.md", "toml"): "tables.toml",
    ("docs/teams.md", "toml"): "access.toml",
}


def run_commands(shell, script):
    lines = script.replace("\\\n", " ").splitlines()
    short = {"EMBANK_DURATION_S": "0.3", "EMBANK_WARMUP_S": "0"}
    for line in (each for each in lines if each.startswith("embank")):
        # 3 is a missed latency budget, which depends on how busy the machine is.
        shell.run(line, (0, 3) if line.startswith("embank bench") else (0,), **short)


def with_real_address(shell, code):
    if not (server := shell.servers.get("50051")):
        return code
    wait_until(lambda: server.metric("embank_store_version") == Store("store").head())
    return re.sub(r"(localhost|127\.0\.0\.1):50051", server.address, code)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:::torch", "ignore::DeprecationWarning")
@pytest.mark.parametrize("page", PAGES)
def test_a_page_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found, variables = blocks(page), {}
    for language, code in found:
        if name := FILES.get((page, language)):
            Path(name).write_text(code)
    assert {"python", "sh"} & {language for language, _ in found}
    with Shell() as shell:
        for step in PAGES[page]:
            shell.run(step) if isinstance(step, str) else step()
        for language, code in found:
            if language == "sh":
                run_commands(shell, code)
            elif language == "python":
                exec(with_real_address(shell, code), variables)
                # So that pickle finds the page's class.
                monkeypatch.setattr("builtins.Ranker", variables.get("Ranker"), raising=False)
        if "client" in variables:
            variables["client"].close()


def test_each_flag_and_metric_that_it_names_exists_or_is_in_the_changelog():
    not_for_users = ":!docs/benchmarks.md", ":!docs/upgrading.md", ":!docs/*internals.md"
    manual = git("grep", "-h", "", RELEASE, "--", "README.md", "docs/*.md", *not_for_users)
    named = set(re.findall(r"`(?:embank[\w -]*? )?(--[a-z][\w-]*)", manual))
    named |= set(re.findall(r"`(embank_(?!server|kernels)\w+)`", manual))
    assert {"--max-queued-bytes", "embank_store_version"} <= named

    commands = [each for group in PROGRAMS.values() for each in group.commands.values()]
    options = [option for command in commands for option in command.params]
    known = {flag for option in options for flag in option.opts + option.secondary_opts}
    known |= {each.name for kind in (ServerMetrics, RouterMetrics) for each in kind().read()}
    known |= {"--build-arg", "--gpus", "--target", "--help"}  # Those of other programs.
    changelog = (ROOT / "CHANGELOG.md").read_text("utf-8").partition("\n## 0.2.0")[0]
    assert not {name for name in named - known if f"`{name}" not in changelog}
