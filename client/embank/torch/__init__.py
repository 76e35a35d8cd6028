"""Runs a torch model with its embedding tables on an Embank server."""

from embank.torch.offloading import offload
from embank.torch.versions import one_version

__all__ = ["offload", "one_version"]
