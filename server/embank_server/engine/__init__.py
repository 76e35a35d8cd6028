"""The tables in memory, the devices that hold them, and the threads that keep them current."""
