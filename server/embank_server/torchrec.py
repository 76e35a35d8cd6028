"""Another name for `embank_server.training`."""

from embank_server.training import Publisher, StaleRowsWarning

__all__ = ["Publisher", "StaleRowsWarning"]
