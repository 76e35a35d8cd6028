"""Answers batches of lookups, from the bytes of their messages to those of their replies.

Start at `step.py`; `records.py` has all that its stages pass to each other. These words are used
throughout:

- step: the function that answers one batch. A turn is one call of it.
- plan: a schema compiled against the tables.
- group: the requests of a batch that share a plan and a snapshot.
- member: a request of the group in hand that has not failed.
- tally: where one feature of one member lies, and what became of its ids.
- heavy: too large for a turn. Such a request is set aside, and answered alone on another thread.
"""
