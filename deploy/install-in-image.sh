#!/bin/sh
# The last step of both targets of the Dockerfile: installs Embank and compiles its CPU kernels.
set -eu
pip install --no-cache-dir --no-deps /src/*.whl
python -c 'import embank_server.rpc.service, embank_kernels.cpu as cpu; cpu.warm_up()'
chown -R embank "$EMBANK_CACHE_DIR"
rm -r /src
