"""Parquet and Arrow files, and the choice and parsing of columns, which text files use too."""
