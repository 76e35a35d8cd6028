import importlib.util
import os

import pytest

pytest_plugins = ["harness.skips"]
pytest.register_assert_rewrite("tests.support", "harness.frames", "harness.raw", "harness.servers")

# Whether a request is shed must not depend on how busy the machine is.
os.environ["EMBANK_MAX_QUEUE_WAIT_MS"] = "600000"

# No test may reach a cloud, or ask a metadata service for credentials. Nothing listens at port 9.
for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
for name in (
    "ENDPOINT_URL",
    "ENDPOINT_URL_STS",
    "METADATA_ENDPOINT",
    "EC2_METADATA_SERVICE_ENDPOINT",
):
    os.environ[f"AWS_{name}"] = "http://127.0.0.1:9"
for name in "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG":
    os.environ[name] = os.devnull
os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"] = "embank", "embank-secret"
os.environ["no_proxy"] = os.environ["NO_PROXY"] = "127.0.0.1,localhost," + os.getenv("no_proxy", "")


@pytest.fixture(scope="session", params=["native", "grpcio"])
def transport(request):
    """The name of each transport in turn. Give it to a server as EMBANK_TRANSPORT."""
    from harness.tools import missing  # Only now are its assertions rewritten.

    modules = "embank_server.transport", "embank_server.transport._native"
    if request.param == "native" and not all(map(importlib.util.find_spec, modules)):
        missing("the native transport")
    return request.param
