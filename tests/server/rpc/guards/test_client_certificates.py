"""Client certificates as `openssl` makes them, on each transport."""

import shutil
import socket
import ssl
import subprocess

import numpy as np
import pytest
import trustme

from embank_server import Table, publish
from harness.servers import serve, wait_until
from harness.tools import missing

EC, RSA = "-newkey ec -pkeyopt ec_paramgen_curve:P-256", "-newkey rsa:2048"
# With no extensions in it, so that `ca` makes version 1, whatever the release of OpenSSL.
CONFIG = """
[ca]
default_ca = own
[own]
database = index
new_certs_dir = .
rand_serial = yes
default_md = sha256
unique_subject = no
policy = any
[any]
commonName = supplied
"""
ACCEPTED = "v1_ec", "v1_rsa", "listed"
REFUSED = "v1_expired", "v1_forged", "unlisted", "v1_of_unlisted"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if not shutil.which("openssl"):
        missing("openssl")
    path = tmp_path_factory.mktemp("certificates")

    def openssl(words):
        subprocess.run(["openssl", *words.split()], cwd=path, check=True, capture_output=True)

    def self_signed(name, subject, key=EC):
        files = f"-keyout {name}.key -out {name}.crt"
        openssl(f"req -x509 {key} -nodes -days 2 -subj /CN={subject} {files}")

    def version_1(name, issuer, key=EC, dates="-days 2"):
        openssl(f"req {key} -nodes -subj /CN={name} -keyout {name}.key -out request")
        signer = f"-cert {issuer}.crt -keyfile {issuer}.key"
        openssl(f"ca -batch -config config -in request -out {name}.crt {signer} {dates}")

    (path / "config").write_text(CONFIG)
    (path / "index").touch()
    self_signed("ca", "ca", RSA)
    self_signed("other_ca", "ca", RSA)
    self_signed("listed", "ranker")
    self_signed("unlisted", "ranker")
    version_1("v1_ec", "listed")
    version_1("v1_rsa", "ca", RSA)
    version_1("v1_expired", "ca", dates="-startdate 200101000000Z -enddate 200102000000Z")
    version_1("v1_forged", "other_ca")
    version_1("v1_of_unlisted", "unlisted")
    if "Version: 1 " not in (path / "v1_ec.crt").read_text():
        pytest.skip("this OpenSSL makes no certificates of version 1")
    trusted = "ca", "listed"
    (path / "cas").write_text("".join((path / f"{name}.crt").read_text() for name in trusted))
    (authority := trustme.CA()).cert_pem.write_to_path(path / "server.ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(path / "server")
    publish(path / "store", {"t": Table(np.ones((1, 1), np.float32))})
    return path


@pytest.fixture(scope="module")
def server(folder, transport):
    flags = "--tls-cert", folder / "server", "--tls-key", folder / "server"
    flags += "--tls-client-ca", folder / "cas", "--transport", transport
    with serve(folder / "store", *flags) as running:
        yield running


def connect(server):
    return socket.create_connection(("127.0.0.1", int(server.address.rpartition(":")[2])), 30)


def is_let_in(server, folder, name, version=ssl.TLSVersion.TLSv1_3):
    """Whether the server goes on to HTTP/2, and sends its settings."""
    context = ssl.create_default_context(cafile=folder / "server.ca")
    context.load_cert_chain(folder / f"{name}.crt", folder / f"{name}.key")
    context.set_alpn_protocols(["h2"])
    context.maximum_version = version
    try:
        with connect(server) as raw, context.wrap_socket(raw, server_hostname="127.0.0.1") as tls:
            tls.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
            return bool(tls.recv(9))
    except (ssl.SSLError, ConnectionError):
        return False


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_version_1_and_listed_self_signed_ones_are_taken_only_if_sound(server, folder, version):
    let_in = [name for name in ACCEPTED + REFUSED if is_let_in(server, folder, name, version)]
    assert let_in == list(ACCEPTED)


@pytest.mark.not_for(transport="grpcio")  # gRPC keeps its own log.
def test_each_cause_of_a_failure_is_logged_once(server, folder):
    for _ in range(20):
        assert not is_let_in(server, folder, "v1_expired")
        connect(server).close()
    with connect(server) as plain:
        plain.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        wait_until(lambda: "corrupt message" in server.log())
    lines = [line for line in server.log().splitlines() if "TLS with 127.0.0.1:" in line]
    assert sum("Expired" in line for line in lines) == 1 and len(lines) <= 6
    assert "more failed since" in lines[-1]
