import os
import re
import subprocess
import sys

import pytest

from harness.servers import ROOT

FILES = {
    "test_module.py": "pytest.skip('all of it', allow_module_level=True)",
    "test_import.py": "pytest.importorskip('embank_absent')",
    "test_each.py": """
@pytest.fixture
def absent(): pytest.skip("in a fixture")
def test_fixture(absent): pass
def test_call(): pytest.skip("in the test")
@pytest.mark.skipif(True, reason="by a mark")
def test_mark(): pass
@pytest.mark.parametrize("value", [])
def test_no_parameters(value): pass
@pytest.mark.xfail
def test_expected(): assert False

@pytest.mark.needs_gpu
def test_gpu(): assert False
@pytest.mark.not_for(a=0, b=0)
@pytest.mark.parametrize("a", [0, 1])
@pytest.mark.parametrize("b", [0, 1])
def test_combinations(a, b): assert a or b
""",
}


@pytest.mark.parametrize(
    ("no_skips", "status", "summary"),
    [
        ("", 0, "3 passed, 6 skipped, 2 deselected, 1 xfailed"),
        ("1", 1, "2 failed, 3 passed, 2 deselected, 5 errors"),
    ],
)
def test_every_kind_of_skip_fails_in_ci_and_only_there(tmp_path, no_skips, status, summary):
    for name, code in FILES.items():
        (tmp_path / name).write_text(f"import pytest\n{code}")
    env = {"EMBANK_TEST_NO_SKIPS": no_skips, "EMBANK_TEST_BACKEND": "numba", "PYTHONPATH": ROOT}
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "-pharness.skips",
            "--continue-on-collection-errors",
        ],
        cwd=tmp_path,
        env=os.environ | env | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert re.search(rf"^{summary} in ", done.stdout, re.MULTILINE), done.stdout
    assert done.returncode == status


def test_the_rule_holds_for_this_suite_in_ci(pytestconfig):
    assert pytestconfig.pluginmanager.has_plugin("harness.skips")
    assert re.search(r"^export .*EMBANK_TEST_NO_SKIPS=1", (ROOT / ".ci/run").read_text(), re.M)
