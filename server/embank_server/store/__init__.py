"""The store: immutable, checksummed files in a folder or a bucket. See docs/store-format.md."""
