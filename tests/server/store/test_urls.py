"""A URL that is incomplete, as after an unset shell variable, names no other place."""

import pytest
from click.testing import CliRunner

from embank_server.cli import main


@pytest.mark.parametrize("url", ["s3://", "s3:///prefix"])
@pytest.mark.parametrize(
    "command",
    [
        "serve URL",
        "versions URL",
        "copy store URL",
        "restore store --from URL",
        "import URL t.npy",
        "import store URL",
        "import store t.npy --keys URL",
        "export URL t t.parquet",
    ],
)
def test_a_url_without_a_bucket_is_refused(tmp_path, monkeypatch, command, url):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(main, command.replace("URL", url).split())
    assert result.exit_code == 2 and "must be followed by a bucket's name" in result.output
    assert not any(tmp_path.iterdir())


def test_an_export_says_that_it_needs_a_local_file(tmp_path):
    result = CliRunner().invoke(main, ["export", str(tmp_path), "t", "s3://bucket/t.parquet"])
    assert result.exit_code == 1 and "export writes local files only" in result.output
