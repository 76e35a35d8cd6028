"""Programs that make calls on a test's behalf, each with another gRPC library.

Each takes a server's address and keeps one channel to it. It starts a call for each line that it
reads, and prints a line when that call ends. Words are parted by single spaces:

    in:   NUMBER RPC TIMEOUT_MS COMPRESSION close|hold REQUEST...
    out:  NUMBER CODE MESSAGE ERROR_INFO REPLY...

`hold` leaves a stream open after its requests. Messages are in base64, and so is MESSAGE.
"""
