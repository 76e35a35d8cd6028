import numpy as np
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from embank import AccessDenied, Client, Tls, Unavailable
from embank.v1 import embeddings_pb2
from embank_server import Table, publish
from harness.raw import connect, failure
from harness.servers import serve, wait_until

METHODS = [
    *(
        f"/embank.v1.Embeddings/{name}"
        for name in embeddings_pb2.DESCRIPTOR.services_by_name["Embeddings"].methods_by_name
    ),
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
]
ROW = {"t": ([0], [[2.0]])}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("access")
    publish(path / "store", {"t": Table(np.ones((1, 1), np.float32))})
    return path


@pytest.fixture(scope="module")
def guarded(folder, transport):
    (folder / "read").write_bytes(b"\xef\xbb\xbfr3ad-secret \r\n\r\n# ranking\r\nr3ad-other\r\n")
    (folder / "write").write_text("wr1te-secret")
    tokens = "--read-tokens", folder / "read", "--write-tokens", folder / "write"
    with serve(folder / "store", "--transport", transport, "--allow-writes", *tokens) as running:
        yield running
    assert "secret" not in running.log()


def can_read(address, **options):
    with Client(address, max_retries=0, **options) as client:
        try:
            return client.rows("t", [0]).shape == (1, 1)
        except (AccessDenied, Unavailable):
            return False


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "header", [None, "Bearer ", "Bearer r3ad-secre", "Basic r3ad-secret", "Bearer # ranking"]
)
def test_every_method_needs_a_known_token(guarded, method, header):
    metadata = [("authorization", header)] if header else []
    with connect(guarded.address) as stub:
        refused = failure(stub.channel.unary_unary(method), b"", metadata=metadata)
    assert (refused.code, refused.reason) == ("UNAUTHENTICATED", "BAD_TOKEN")
    assert "secre" not in refused.message


def test_health_stays_open(guarded):
    with connect(guarded.address) as stub:
        for service in "", "embank.v1.Embeddings":
            reply = health_pb2_grpc.HealthStub(stub.channel).Check(
                health_pb2.HealthCheckRequest(service=service)
            )
            assert reply.status == reply.SERVING


def test_only_a_write_token_writes_and_both_kinds_read(guarded):
    for token in "r3ad-secret", "wr1te-secret":
        assert can_read(guarded.address, token=token)
        assert can_read(guarded.address, token=token, stream=True)
    with Client(guarded.address, token="r3ad-secret") as reader:
        for write in lambda: reader.upsert(ROW), lambda: reader.erase("t", [5]):
            with pytest.raises(AccessDenied) as raised:
                write()
            assert raised.value.reason == "WRITE_DENIED"
    with Client(guarded.address, token="wr1te-secret") as writer:
        assert 1 < writer.upsert(ROW) < writer.erase("t", [5])


def test_tokens_change_without_a_restart(guarded, folder):
    assert can_read(guarded.address, token="r3ad-other")
    (folder / "read").write_text("r3ad-secret\nr3ad-new\n")
    wait_until(lambda: can_read(guarded.address, token="r3ad-new"))
    assert not can_read(guarded.address, token="r3ad-other")


def test_reflection_describes_the_service(stub):
    database = ProtoReflectionDescriptorDatabase(stub.channel)
    assert set(database.get_services()) == {"embank.v1.Embeddings", "grpc.health.v1.Health"}
    file = database.FindFileContainingSymbol("embank.v1.LookupRequest")
    [request] = [each for each in file.message_type if each.name == "LookupRequest"]
    assert request.field[0].type_name == ".embank.v1.Schema"


def test_mutual_tls_takes_renewed_certificates_without_a_restart(folder, transport):
    def issue(authority, name, stem):
        issued = authority.issue_cert(name)
        issued.private_key_pem.write_to_path(folder / f"{stem}.key")
        issued.cert_chain_pems[0].write_to_path(folder / f"{stem}.crt")
        return {"cert": folder / f"{stem}.crt", "key": folder / f"{stem}.key"}

    old, new = trustme.CA(), trustme.CA()
    old.cert_pem.write_to_path(folder / "old.ca")
    new.cert_pem.write_to_path(folder / "new.ca")
    own = issue(old, "127.0.0.1", "server")
    known, stranger = issue(old, "ranker", "known"), issue(new, "ranker", "stranger")
    flags = "--tls-cert", own["cert"], "--tls-key", own["key"], "--tls-client-ca", folder / "old.ca"
    with serve(folder / "store", "--transport", transport, *flags) as server:
        assert can_read(server.address, tls=Tls(ca=folder / "old.ca", **known))
        assert not can_read(server.address)
        assert not can_read(server.address, tls=Tls(ca=folder / "old.ca"))
        assert not can_read(server.address, tls=Tls(ca=folder / "old.ca", **stranger))
        assert server.get("/healthz") == "SERVING\n"

        new.issue_cert("127.0.0.1").cert_chain_pems[0].write_to_path(
            own["cert"]
        )  # Without its key.
        assert can_read(server.address, tls=Tls(ca=folder / "old.ca", **known))
        issue(new, "127.0.0.1", "server")
        assert can_read(server.address, tls=Tls(ca=folder / "new.ca", **known))
        assert not can_read(server.address, tls=Tls(ca=folder / "old.ca", **known))
