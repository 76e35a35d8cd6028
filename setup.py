"""Builds the native transport and sender where there is Rust. All else is in pyproject.toml."""

import os

from setuptools import setup
from setuptools_rust import RustExtension

choice = os.environ.get("EMBANK_NATIVE") or "auto"
if choice not in ("auto", "require", "skip"):
    raise SystemExit(f"EMBANK_NATIVE is {choice!r}; use auto, require or skip")

if choice == "skip":
    setup()
else:
    # The crate is compiled once, and each package gets a copy: the SDK never imports the server.
    extensions = [
        RustExtension(
            module,
            "server/native/Cargo.toml",
            cargo_manifest_args=["--locked"],
            debug=False,  # Also in an editable install.
            optional=choice == "auto",
        )
        for module in ("embank_server.transport._native", "embank.bench._sender")
    ]
    setup(rust_extensions=extensions, options={"bdist_wheel": {"py_limited_api": "cp311"}})
