"""An NVIDIA GPU as a device: its memory, its streams and its cache of hot rows."""
