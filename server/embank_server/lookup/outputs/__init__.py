"""The kinds of output. Each checks its options, describes its bytes, and launches its kernel."""
