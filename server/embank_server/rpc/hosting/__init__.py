"""What a server and a router both need around their RPCs: limits, TLS, tokens and health."""
