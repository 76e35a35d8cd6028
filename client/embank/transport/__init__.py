"""How a call reaches a server: channels, streams, deadlines and retries."""
