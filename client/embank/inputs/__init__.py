"""What callers pass in, checked and made ready to send."""
