"""Noticing commit files that have gone missing, without listing them all for every commit."""

import math
import time
from pathlib import Path

from embank_server.store.layout import Layout

_TRUSTED_S = 1.0


class GapCheck:
    """Decides when the folder of commits must be listed again.

    Every writer checks before it commits, so the folder needs listing only if it has changed
    since the last commit. Timestamps can be coarse, so it is also listed once a second.
    """

    def __init__(self, layout: Layout[Path]) -> None:
        self._layout = layout
        self._listed_at = self._trusted_until = -math.inf
        self._own_commit = 0, 0  # Its version, and the folder's time just after it.

    def is_due(self, head: int) -> bool:
        """Whether a commit can have gone since the last was made. If so, the caller lists them."""
        changed_at = self._layout.commits.stat().st_mtime_ns
        if time.monotonic() < self._trusted_until:
            version, committed_at = self._own_commit
            if version != head:  # Its writer moved the mark afterwards.
                committed_at = self._layout.head.exists() and self._layout.head.stat().st_mtime_ns
            if changed_at <= committed_at:
                return False
        self._listed_at, self._trusted_until = time.monotonic(), -math.inf
        return True

    def committed(self, version: int) -> None:
        """Says that nothing was missing, and that `version` has just been created."""
        self._own_commit = version, self._layout.commits.stat().st_mtime_ns
        self._trusted_until = self._listed_at + _TRUSTED_S
