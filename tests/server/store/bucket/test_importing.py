"""`import` of files that are in a bucket."""

import io
import os
from pathlib import Path

import numpy as np
from click.testing import CliRunner

from embank_server.cli import main
from embank_server.store.backends.bucket.clients import Clients
from embank_server.store.reader import Store
from tests.server.store.contents import contents, files, overwrite, vectors


def test_a_file_a_folder_of_parts_keys_and_a_list(bucket, tmp_path):
    def run(*arguments, status=0):
        result = CliRunner().invoke(main, ["import", *map(str, [bucket / "store", *arguments])])
        assert result.exit_code == status, result.output
        return result.output

    botocore_client = Clients(bucket.bucket).multipart  # obstore drops a slash at the end.
    np.save(rows := io.BytesIO(), vectors(5, 6))
    overwrite(bucket / "in/rows.npy", rows.getvalue())
    overwrite(bucket / "in/keys.txt", b"7\n8\n")
    overwrite(bucket / "in/parts/_SUCCESS", b"")
    for marker in "parts/", "parts/_temporary/", "parts/empty/", "parts/old_$folder$", "none/":
        botocore_client.put_object(Bucket=bucket.bucket, Key=f"{bucket.key}/in/{marker}")
    for id in 1, 2:
        overwrite(bucket / f"in/parts/part-{id}.csv", b"id,a,b,c,d\n%d,3,3,3,3\n" % id)
    overwrite(bucket / "in/list.toml", b'[[import]]\nfile = "rows.npy"\ntable = "near"\n')
    (tmp_path / "list.toml").write_text(f'[[import]]\nfile = "{bucket}/in/rows.npy"\ntable = "far"')

    run(bucket / "in/rows.npy", "--keys", bucket / "in/keys.txt")
    run(f"{bucket}/in/parts/", "--id-column", "id")
    run(bucket / "in/list.toml")
    run(tmp_path / "list.toml")
    assert f"{bucket}/in/row does not exist" in run(bucket / "in/row", status=1)
    assert "has no file in it" in run(bucket / "in/none", status=1)
    dense = {0: 5, 1: 6}
    expected = {"rows": {7: 5, 8: 6}, "parts": {1: 3, 2: 3}, "near": dense, "far": dense}
    assert contents(Store(bucket / "store")) == expected
    assert not files(Path(os.environ["EMBANK_STORE_CACHE_DIR"]))
