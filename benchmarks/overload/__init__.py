"""A server under more load than it can take."""
