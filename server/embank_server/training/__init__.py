"""Publishing the embedding tables of a torch or TorchRec model while it trains."""

from embank_server.training.publisher import Publisher, StaleRowsWarning

__all__ = ["Publisher", "StaleRowsWarning"]
