"""The code that runs inside the other servers, in the peers' environment."""
