"""Builds the native transport where there is Rust. All else is in pyproject.toml."""

import os

from setuptools import setup
from setuptools_rust import RustExtension

choice = os.environ.get("EMBANK_NATIVE") or "auto"
if choice not in ("auto", "require", "skip"):
    raise SystemExit(f"EMBANK_NATIVE is {choice!r}; use auto, require or skip")

if choice == "skip":
    setup()
else:
    transport = RustExtension(
        "embank_server.transport._native",
        "server/native/Cargo.toml",
        cargo_manifest_args=["--locked"],
        debug=False,  # Also in an editable install.
        optional=choice == "auto",
    )
    setup(rust_extensions=[transport], options={"bdist_wheel": {"py_limited_api": "cp311"}})
