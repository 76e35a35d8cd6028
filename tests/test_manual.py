"""What the manual names exists, and the pages that have no test elsewhere run as written."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch
import trustme
import yaml

from docs.reference import generate
from embank import Client, __version__
from embank_server import Table, publish
from embank_server.monitoring.metrics import RouterMetrics, ServerMetrics
from embank_server.store.reader import Store
from harness.servers import ROOT
from harness.tools import tool
from tests.deploy.helm.chart import pod_of, render
from tests.support.manual import PROGRAMS, Shell, blocks, commands

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
ROWS = np.random.default_rng(0).standard_normal((1030, 64), np.float32)
SOURCE_FOLDERS = (
    *("client", "deploy", "docs", "examples", "kernels", "proto", "server"),
    *("benchmarks", "harness", "tests"),
)
SOURCE_SUFFIXES = ".py", ".rs", ".proto", ".yaml"
# Folders that the pages name, and that are in a store, a build or a user's data.
NOT_SOURCE = {"commits/", "drafts/", "head/", "live/", "tue/", "build/"}


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Shell() as running:
        yield running


@pytest.fixture(scope="module")
def source_paths():
    """Each file and folder of the project, with a slash in front and after a folder."""
    paths = [path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*")]
    files = [path.relative_to(ROOT) for path in paths if path.suffix in SOURCE_SUFFIXES]
    files += [path.relative_to(ROOT) for path in ROOT.glob("*.py")]
    return {f"/{file}" for file in files} | {f"/{up}/" for file in files for up in file.parents}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_source_paths_lead_somewhere(page, source_paths):
    text = page.read_text(encoding="utf-8")
    for target, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", text):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
            assert anchor in anchors, target

    named = {
        name
        for name in re.findall(r"`(\w[\w./-]*)`", text)
        if name.endswith((*SOURCE_SUFFIXES, "/")) and name not in NOT_SOURCE
    }
    for module in re.findall(r"-[mp] ((?:benchmarks|examples|harness|tests)\.[\w.]*\w)", text):
        path = module.replace(".", "/")
        named.add(f"{path}/" if (ROOT / path).is_dir() else f"{path}.py")
    assert not [name for name in named if not any(p.endswith(f"/{name}") for p in source_paths)]


def test_the_flags_that_the_guides_name_exist():
    subcommands = [each for group in PROGRAMS.values() for each in group.commands.values()]
    parameters = [parameter for each in subcommands for parameter in each.params]
    flags = {flag for each in parameters for flag in each.opts + each.secondary_opts}
    of_other_programs = {"--build-arg", "--gpus", "--target", "--help"}
    for page in PAGES:
        if page.name not in ("benchmarks.md", "CHANGELOG.md"):
            named = re.findall(r"`(?:embank[\w -]*? )?(--[a-z][\w-]*)", page.read_text("utf-8"))
            assert set(named) - of_other_programs <= flags, page.name


def test_the_metrics_that_the_guides_name_exist():
    exported = {each.name for kind in (ServerMetrics, RouterMetrics) for each in kind().read()}
    for page in PAGES:
        named = re.findall(r"`(embank_(?!server|kernels)\w+)`", page.read_text("utf-8"))
        assert set(named) <= exported, page.name


def test_the_reference_is_what_the_code_says():
    pages = generate.pages()
    assert set(pages) == set(generate.FOLDER.glob("*.md"))
    stale = [path.name for path, text in pages.items() if path.read_text("utf-8") != text]
    assert not stale, "run `make reference`"


def test_the_kernels_page():
    found = {}
    exec(*blocks("kernels.md", "python"), found)
    torch.testing.assert_close(found["restored"], found["table"], atol=0.03, rtol=0)
    torch.testing.assert_close(found["pooled"][0, :64], found["restored"][7:9].mean(0))
    assert found["dense"].tolist() == [[7, 8], [-1, 9], [-1, -1], [-1, 3]]
    assert found["jagged"].tolist() == found["ids"].tolist() == [7, 8, 9, 3]
    assert found["lengths"].tolist() == [2, 0, 1, 1]


@pytest.mark.slow
def test_the_plot_of_the_kernels_page(tmp_path):
    [[_, *arguments, plot]] = commands(blocks("kernels.md", "sh")[0])
    subprocess.run([sys.executable, *arguments, tmp_path / "plot.svg"], cwd=ROOT, check=True)
    for path in tmp_path / "plot.svg", ROOT / plot:
        assert "fp8_e4m3" in path.read_text(encoding="utf-8")


def test_the_import_page(shell):
    ids = np.arange(len(ROWS)) * 7
    np.save("movies.npy", ROWS)
    np.save("movie_ids.npy", ids)
    np.savez("items.npz", vectors=ROWS, ids=ids)
    safetensors.numpy.save_file({"towers.user.weight": ROWS, "dense": ROWS}, "model.safetensors")
    packed = torch.zeros((3, 80), dtype=torch.uint8)
    torch.save({"sparse.embedding_bags.ads.weight": packed}, "quantized.pt")
    pd.DataFrame({"user": ids, "vector": list(ROWS)}).to_parquet("users.parquet")
    Path("products.csv").write_text("sku,e0,e1\nA-17,0.25,-1.5\n")
    Path("tables.toml").write_text(*blocks("import.md", "toml"))

    for script in blocks("import.md", "sh"):
        shell.run(script)

    with Client(shell.servers["50051"].address, timeout_s=60) as client:
        tables = client.tables(min_version=Store("store").head())
        served = client.rows("movies", ids)
    assert {name: (each.format, each.keyed) for name, each in tables.items()} == {
        "movies": ("uint8", True),
        "tue/towers.user.weight": ("fp32", False),
        "items": ("fp32", True),
        "ads": ("uint8", False),
        "products": ("fp32", True),
        "wed/movies": ("uint8", True),
        "wed/users": ("fp8_e4m3", True),
    }
    np.testing.assert_array_equal(np.stack(pd.read_parquet("movies.parquet").vector), served)
    np.testing.assert_array_equal(
        safetensors.numpy.load_file("movies.safetensors")["vectors"], served
    )


def test_the_operations_and_load_testing_pages(shell):
    publish("store", {"movies": Table(ROWS, format="uint8"), "genres": Table(ROWS[:20])})
    plain, guarded = blocks("operations.md", "sh")
    shell.run(plain)
    Path("requests.jsonl").write_text(*blocks("bench.md", "json"))
    short = {"EMBANK_DURATION_S": "0.3", "EMBANK_WARMUP_S": "0"}
    # 3 is a missed latency budget, which depends on how busy the machine is.
    reports = shell.run("".join(blocks("bench.md", "sh")), exit_codes=(0, 3), **short)
    runs = json.loads(reports[2])["runs"]
    assert [(run["concurrency"], run["errors"]) for run in runs] == [(1, {}), (64, {})]
    assert Path("latency.png").read_bytes().startswith(b"\x89PNG")

    authority = trustme.CA()
    identity = authority.issue_cert("localhost")
    authority.cert_pem.write_to_path("ca.crt")
    identity.cert_chain_pems[0].write_to_path("server.crt")
    identity.private_key_pem.write_to_path("server.key")
    for name, token in {"readers.txt": "r", "writers.txt": "w", "token.txt": "r"}.items():
        Path(name).write_text(token)
    [listing] = shell.run(guarded)
    assert "movies" in listing


@pytest.mark.slow
def test_the_commands_of_the_cluster_page(shell):
    publish("store", {"movies": Table(ROWS), "genres": Table(ROWS[:20])})
    np.save("items.npy", ROWS[:101])
    whole_tables, partitions, *_ = blocks("cluster.md", "sh")
    [listing] = shell.run(whole_tables)
    assert "movies" in listing and "genres" in listing
    shell.close()
    _, listing = shell.run(partitions)
    assert re.search(r"items .* 101 ", listing)


def test_the_helm_page():
    [[_, _, *arguments]] = commands(*blocks("helm.md", "sh"))
    rendered = subprocess.check_output([tool("helm"), "template", *arguments], cwd=ROOT, text=True)
    assert f"registry.example.com/embank:{__version__}" in rendered

    sharded, resharding = (render(yaml.safe_load(each)) for each in blocks("helm.md", "yaml"))
    assert "--device=cuda:0" in pod_of(sharded, "shard-items")["containers"][0]["args"]
    arguments = pod_of(resharding, "router")["containers"][0]["args"]
    assert sum(each.startswith("--shard=") for each in arguments) == 4 + 6
