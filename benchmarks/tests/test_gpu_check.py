import json
import os
import subprocess
import sys
import zipfile

import pytest

from benchmarks.gpu import check as gpu_check
from benchmarks.gpu.check import Part
from harness.gpu.target import ROOT


def check(*arguments, **environment):
    command = [sys.executable, "-m", "benchmarks.gpu.check", *arguments]
    environment = os.environ | environment
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_rehearsal_without_the_native_transport_checks_its_answers_and_gives_no_figure(tmp_path):
    parts = ["server", "races", "crowded", "bandwidth", "fbgemm", "engine", "search"]
    done = check("--out", tmp_path, "--rehearse", "--parts", *parts, EMBANK_TRANSPORT="grpcio")
    assert done.returncode == 0, done.stdout
    assert "REHEARSAL" in done.stdout
    summary = json.loads((tmp_path / "gpu-check.json").read_text())
    outcomes = {each["part"]: each["outcome"] for each in summary["parts"]}
    assert outcomes == dict.fromkeys(parts, "passed")
    findings = {each["measure"]: each for part in summary["parts"] for each in part["findings"]}
    assert (summary["rehearsal"], summary["gpu"]) == (True, None)
    assert summary["versions"]["transport"] == "grpcio"
    for measure, target in [
        ("pooled uint8", "at least 70"),
        ("pooled fp8_e4m3", "at least 70"),
        ("keyed rank, bytes in to pinned bytes out", "at least 25000"),
        ("rank on the host, Zipf, cached against not", "at least 3"),
        ("GPU server, single, lone, p50", "under 150"),
        ("longest lookup during a crowded swap", "under 50"),
        ("pooled fp16, small, against FBGEMM", "at least 1"),
    ]:
        assert findings[measure].get("target") == target
    assert not [each for each in findings.values() if each.keys() & {"rounds", "met"}]


def test_a_part_imports_a_package_that_is_only_there_as_a_wheel(tmp_path, monkeypatch):
    for name in "carried", "numpy":  # The second must not hide the one that is installed.
        with zipfile.ZipFile(tmp_path / f"{name}-1-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", "")
            wheel.writestr(f"{name}-1.dist-info/METADATA", f"Name: {name}\nVersion: 1\n")
    monkeypatch.setattr(gpu_check, "WHEELS", tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    part = Part("imports", ("carried",), ("-c", "import carried; from numpy import array"), 60)
    assert gpu_check.run(part, tmp_path, False).outcome == "not run"
    gpu_check.unpack_missing_packages()
    assert gpu_check.run(part, tmp_path, False).outcome == "passed"


def test_without_a_gpu_it_refuses_rather_than_rehearse(tmp_path):
    done = check("--out", tmp_path, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1
    assert "finds no GPU; --rehearse" in done.stderr


def test_a_part_that_fails_hangs_or_lacks_a_package_does_not_stop_the_rest(
    tmp_path, monkeypatch, capsys
):
    finding = {"measure": "m", "unit": "us", "target": "under 2", "met": False, "rounds": [3, 4, 9]}
    stages = [
        [Part("fails", (), ("-c", "raise ValueError('no luck')"), 60)],
        [Part("hangs", (), ("-c", "import signal; signal.pause()"), 0)],
        [Part("lacks", ("numpy", "embank-absent"), ("-c", ""), 60)],
        [Part("measures", (), ("-c", f"print({json.dumps(finding)!r})"), 60)],
    ]
    statuses = []
    monkeypatch.setattr(gpu_check, "stages", lambda rehearse: stages)
    monkeypatch.setattr(gpu_check, "gpu_name", lambda: "a made-up GPU")
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--out", str(tmp_path)])
    monkeypatch.setattr(sys, "exit", statuses.append)
    gpu_check.main()
    printed = capsys.readouterr().out
    assert "| fails | failed | ValueError: no luck; see fails.log |" in printed
    assert "| hangs | failed | stopped after 0 s; see hangs.log |" in printed
    assert "| lacks | not run | needs embank-absent |" in printed
    assert "| m | 4.00 (3.00-9.00) us | under 2 us | **missed** |" in printed
    assert statuses == [True]


def test_a_part_gets_only_the_time_that_is_left(tmp_path):
    part = Part("hangs", (), ("-c", "import signal; signal.pause()"), 0.8)
    assert "stopped after 0 s" in gpu_check.run(part, tmp_path, False, left_s=0.5).detail
    assert "--parts hangs" in gpu_check.run(part, tmp_path, False, left_s=0.3).detail


def test_an_extension_that_another_python_has_named_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "ROOT", tmp_path)
    names = [tmp_path / each for each in gpu_check.EXTENSIONS]
    for name in names:
        name.parent.mkdir(parents=True)
    assert not gpu_check.link_extension()
    names[0].with_suffix(".cpython-39-x86_64-linux-gnu.so").write_text("built")
    assert gpu_check.link_extension()
    assert [name.with_suffix(".abi3.so").read_text() for name in names] == ["built"] * 2
