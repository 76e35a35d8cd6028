import importlib.util
import os

import pytest

pytest.register_assert_rewrite("tests.support")

# Whether a request is shed must not depend on how busy the machine is.
os.environ["EMBANK_MAX_QUEUE_WAIT_MS"] = "600000"


@pytest.fixture(scope="session", params=["native", "grpcio"])
def transport(request):
    """The name of each transport in turn. Give it to a server as EMBANK_TRANSPORT."""
    from tests.support.tools import missing  # Only now are its assertions rewritten.

    modules = "embank_server.transport", "embank_server.transport._native"
    if request.param == "native" and not all(map(importlib.util.find_spec, modules)):
        missing("the native transport")
    return request.param
