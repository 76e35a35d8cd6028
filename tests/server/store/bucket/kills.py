"""`python -m ... FOLDER URL` runs each write on copies of a store, at URL/WRITE/STEP, and kills it
just before that change to the bucket. It prints the exit codes."""

import json
import os
import shutil
import signal
import sys
import tempfile
import traceback
from itertools import count

from embank_server.store.backends.opening import locate
from embank_server.store.reader import Store
from embank_server.store.upkeep.copying import copy
from tests.server.store.faults import WRITES


def run_killed(folder, url, write, fatal_step):
    from embank_server.store.backends.bucket import s3

    s3._IMPORTED_IN = os.getpid()  # The parent has made no request.
    if write != "create":
        copy(Store(folder), url)
    steps = count()

    def on_call(frame, event, _):
        code = frame.f_code
        is_change = code.co_name in ("write", "create", "delete", "upload")
        if event == "call" and code.co_filename == s3.__file__ and is_change:
            is_probe = "probe" in str(frame.f_locals.get("url", frame.f_locals.get("urls")))
            if not is_probe and next(steps) == fatal_step:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(on_call)
    WRITES[write](url)


def exit_codes(folder, prefix, write):
    codes = []
    while not codes or codes[-1] < 0:
        if not (child := os.fork()):
            try:
                run_killed(folder, prefix / str(len(codes)), write, len(codes))
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        codes.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    return codes


if __name__ == "__main__":
    folder, url = sys.argv[1], locate(sys.argv[2])
    with tempfile.TemporaryDirectory() as warm_up:  # Loads the kernels before the forks.
        shutil.copytree(folder, warm_up, dirs_exist_ok=True)
        for write in ("erase", "compact", "import"):
            WRITES[write](warm_up)
    print(json.dumps({write: exit_codes(folder, url / write, write) for write in WRITES}))
