"""Publishing the embedding tables of a TorchRec or plain torch model while it trains."""

from embank_server.training.publisher import Publisher, StaleRowsWarning

__all__ = ["Publisher", "StaleRowsWarning"]
