"""The methods of both clients, each written once and free of I/O."""
