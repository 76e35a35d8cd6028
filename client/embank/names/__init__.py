"""What tables are called. The SDK and the server both follow these rules."""
