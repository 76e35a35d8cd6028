"""Finds the token in a call's headers. The native transport does the same, in `call.rs`."""

import hashlib

from embank_server.transport.interface import Headers


def token_digest(headers: Headers) -> bytes:
    """The SHA-256 of the bearer token, or nothing."""
    header = next((value for key, value in headers if key == "authorization"), "")
    scheme, _, token = header.partition(" ")
    token = token.strip() if scheme.lower() == "bearer" else ""
    return hashlib.sha256(token.encode(errors="replace")).digest() if token else b""
