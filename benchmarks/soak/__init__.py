"""Mixed traffic for a long time. `__main__` describes it."""
