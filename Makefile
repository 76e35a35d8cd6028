# Each target does its own set-up, in .venv. Versions are pinned in pyproject.toml and constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv-oldest/bin
INSTALL := pip install -q -c constraints.txt
PINS := pyproject.toml constraints.txt
OUT ?= build/gpu-check
FUZZ_S ?= 120

# The development packages are compiled as they are imported, since most of their files never are.
unexport PYTHONDONTWRITEBYTECODE

CRATE := --manifest-path server/native/Cargo.toml

.PHONY: tools demo test test-slow lint crate compare compare-kernels stubs reference gpu-check gpu-wheels image-check fuzz \
	constraints dist

demo: .venv/demo .venv/embank
	$(BIN)/python -m examples.movielens

test: .venv/dev .venv/embank .venv-oldest/ready
	$(BIN)/python -m pytest -n 2 --dist worksteal -q -m 'not slow'

test-slow: .venv/dev .venv/embank .venv-oldest/ready
	$(BIN)/python -m pytest -n 2 --dist worksteal -q -m slow

lint: .venv/dev .venv/embank
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/buf lint
	$(BIN)/hadolint Dockerfile

# The native transport's own checks. Its tests link against Python.
crate: .venv/pip
	cargo fmt $(CRATE) --check
	PYO3_PYTHON=$(CURDIR)/$(BIN)/python cargo clippy $(CRATE) --locked --all-targets -- -D warnings
	PYO3_PYTHON=$(CURDIR)/$(BIN)/python \
	  LD_LIBRARY_PATH=$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_config_var("LIBDIR"))') \
	  cargo test $(CRATE) --locked -q

stubs: .venv-oldest/ready
	$(OLDEST)/python -m grpc_tools.protoc -Iproto --python_out=$(or $(STUBS),client) \
	  --pyi_out=$(or $(STUBS),client) proto/embank/v1/*.proto
	$(OLDEST)/python -m grpc_tools.protoc -Iproto --grpc_python_out=$(or $(STUBS),client) \
	  proto/embank/v1/embeddings.proto

# The wheel is built from the source distribution, so a file that is missing there fails the build.
dist: .venv/dist
	EMBANK_NATIVE=require $(BIN)/python -m build

# Takes the newest versions that the pins of pyproject.toml allow.
constraints: .venv/pip
	$(BIN)/pip install -q --dry-run --ignore-installed --report .venv/resolved.json \
	  --group dev --group dist --group fuzz
	$(BIN)/python .ci/constraints.py < .venv/resolved.json > constraints.txt

# Writes docs/reference/ from the commands' help, the docstrings, the proto files and the metrics.
reference: .venv/dev .venv/embank
	$(BIN)/python -m docs.reference.generate

compare: .venv/dev .venv/embank .venv-peers/ready
	$(BIN)/python -m benchmarks.compare $(ARGS)

compare-kernels: .venv-peers/ready
	for kernels in pooled ops; do \
	  PYTHONPATH=kernels .venv-peers/bin/python -m benchmarks.kernels.$$kernels $(ARGS) || exit; done

# An input that fails is saved in build/fuzz/. Give its path to the same module to run it again.
fuzz: .venv/fuzz .venv/embank
	mkdir -p build/fuzz
	for target in requests store; do $(BIN)/python -m tests.server.fuzz.guided $$target \
	  -max_total_time=$(FUZZ_S) -artifact_prefix=build/fuzz/$$target- || exit; done

# Programs for the tests of the Helm chart, the wire and S3, from conda-forge. They are static
# binaries, so they need none of their packages' dependencies.
TOOLS := etcd=3.4.16 grpcurl=1.9.3 kubernetes-helm=4.2.0 kubernetes-server=1.34.3 \
	minio-server=2025.01.20.14.49.07

tools: .tools/ready

.tools/ready: Makefile
	micromamba create -q -y -p $(CURDIR)/.tools --override-channels -c conda-forge --no-deps $(TOOLS)
	touch $@

# Needs root, buildah, debootstrap and iproute2.
image-check:
	deploy/check-image.sh

# Installs nothing: it runs on whichever Python has torch and Triton.
gpu-check:
	PYTHONPATH=client:kernels:server $(PYTHON) -m benchmarks.gpu.check --out $(OUT) $(ARGS)

# For a GPU machine without a network: what an image with torch, Numba and gRPC may still lack.
gpu-wheels: .venv/pip
	$(BIN)/pip download -q --no-deps --only-binary :all: --group gpu-wheels -d build/gpu-wheels

.venv/pip .venv-oldest/pip .venv-peers/pip:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q 'pip>=25.1'
	touch $@

# Builds the native transport too, if there is Rust.
.venv/embank: pyproject.toml setup.py $(wildcard server/native/Cargo.* server/native/src/* server/native/src/*/*) .venv/pip
	$(BIN)/pip install -q --no-deps -e .
	touch $@

.venv/demo: $(PINS) .venv/pip
	$(BIN)/$(INSTALL) --group demo
	touch $@

.venv/dev: $(PINS) .venv/pip
	$(BIN)/$(INSTALL) --no-compile --group dev
	$(BIN)/pip install -q --no-deps --group torchrec
	touch $@ .venv/demo

.venv/dist: $(PINS) .venv/pip
	$(BIN)/$(INSTALL) --group dist
	touch $@

.venv/fuzz: .venv/dev
	$(BIN)/$(INSTALL) --group fuzz
	touch $@

.venv-oldest/ready: $(PINS) .venv-oldest/pip
	EMBANK_NATIVE=skip $(OLDEST)/$(INSTALL) --group oldest -e .
	touch $@

.venv-peers/ready: pyproject.toml .venv-peers/pip
	.venv-peers/bin/pip install -q --group peers
	touch $@
