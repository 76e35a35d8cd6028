"""What offloading and publishing cost a torch model."""
