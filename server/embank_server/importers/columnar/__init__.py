"""Parquet and Arrow files, and what all tables of columns share."""
