"""The kinds of output. Each has a class that checks its options and describes its bytes when a plan
is made, and a kernel that fills those bytes on the CPU."""
