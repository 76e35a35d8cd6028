"""The shards behind a router: how each is reached, and which tables it holds."""
