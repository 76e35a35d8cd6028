"""The hardware that holds the tables: the `Device` interface, the CPU and a GPU."""
