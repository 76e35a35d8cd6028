#!/bin/sh
# The last step of both targets of the Dockerfile: installs Embank and compiles its kernels.
set -eu
pip install --no-cache-dir --no-deps /src/*.whl
python -c 'import embank_server.rpc.service, embank_server.router.service
import embank_kernels.cpu as cpu; cpu.warm_up()'
if [ -n "${GPU_ARCHS:-}" ]; then
  python -c 'import os, embank_server.lookup.gpu.stages, embank_kernels.cpu as cpu
import embank_server.search.gpu
from embank_kernels.gpu.launching import prebuilt
cpu.warm_up()
prebuilt.build(map(int, os.environ["GPU_ARCHS"].split()))'
fi
chown -R embank "$EMBANK_CACHE_DIR"
rm -r /src
