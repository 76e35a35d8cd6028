"""`embank_server.open`: the server's follower and step, inside the caller's own process."""
