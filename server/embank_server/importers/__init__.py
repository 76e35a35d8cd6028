"""Reads embedding tables from files of many kinds, and writes them to a store."""
