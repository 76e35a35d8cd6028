"""Exact search over a whole table. Start at `searcher.py`.

A scan bounds the score of every row, cheaply and for many queries at once. The few rows whose bound
reaches a query's bar are scored by the kernel of `Score`, and only those scores decide.

- job: one request, from its arrival to its reply.
- scan: one reading of a table, for the queries of some jobs.
- shortlist: the best rows of one query so far.
"""
