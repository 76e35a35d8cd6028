"""Messages read and written in place, without protobuf's copies."""
