"""Following the store: new versions are loaded beside the lookups, and then swapped in."""
