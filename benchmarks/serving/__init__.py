"""What the benchmarks of running servers share: tables, lean clients and load."""
