"""A server under more load than it can take, and under clients that hog it."""
