"""All I/O of a store: the `Backend` interface, and the folder and the bucket behind it."""
