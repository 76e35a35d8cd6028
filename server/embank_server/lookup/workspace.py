"""The arrays that a step works in, and the meaning of their columns.

Compiled code reads and writes them for a whole batch, so that Python does nothing per request.
"""

from typing import Annotated, Any

import numpy as np
from numba import types

from embank_server.transport import interface

MAX_REQUESTS = 256  # In one turn of the engine.

# The columns of `requests`, after the transport's. Those of a tensor are its address, its number
# of elements, and the bytes of one.
(
    STATE,
    DETAIL,  # Two numbers that go with some states.
    DETAIL_2,
    START,  # In its message.
    BODY,  # The LookupRequest.
    BODY_BYTES,
    TAG,
    DEADLINE_NS,
    GROUP,
    BATCH_SIZE,
    WANTS_TIMES,
    # Requests that agree in these five form a group, and share a plan and a snapshot.
    SCHEMA,
    SCHEMA_BYTES,
    DTYPE,
    VERSION,
    MIN_VERSION,
    IDS,
    ID_COUNT,
    ID_BYTES,
    LENGTHS,
    LENGTH_COUNT,
    LENGTH_BYTES,
    WEIGHTS,
    WEIGHT_COUNT,
    WEIGHT_BYTES,
    QUERIES,
    QUERY_COUNT,
    QUERY_BYTES,
    REQUEST_COLUMNS,
) = range(4, 33)

# The states of a request, with the details that go with each.
(
    OK,
    # It leaves the step, and comes back.
    UNUSUAL,  # Protobuf must parse it: typed numbers, repeated or unknown fields, or damage.
    EARLY,  # Its version is yet to come.
    HEAVY,  # It would hold up the others. The most bytes that its reply can have.
    # It is refused.
    GONE,
    EXPIRED,
    SHED,
    NO_ROOM,
    GROUP_FAILED,
    TOO_MANY,  # The column of the tensor, and its number of elements.
    REPLY_TOO_LARGE,  # Its bytes.
    BAD_LENGTHS,
    BAD_QUERIES,
    BAD_WEIGHT_COUNT,  # The number expected.
    BAD_WEIGHT,  # The feature, and the weight's position.
    UNKNOWN_ID,  # The feature, and the id.
    UNKNOWN_FALLBACK,  # The feature, and the id.
    WRONG_SHARD,  # The feature, and the id.
    TWO_REQUESTS,
    # Its whole message is refused, and the stream ends.
    BROKEN_BUNDLE,  # The byte at which it breaks.
    HUGE_BUNDLE,
) = range(21)

# The columns of `costs`, which has a row for each group: its state, and what its requests cost.
GROUP_STATE, FEATURES, FIXED_BYTES, SAMPLE_BYTES, ID_REPLY_BYTES, ID_READ_BYTES = range(6)
QUERY_DIM = 6  # How many values of `queries` each sample needs.
COST_COLUMNS = 7

# The columns of `tallies`, which has a row for each feature of each member, and one more for each
# member: where its bags, ids and weights start in the request, how many ids are missing and how
# many kept, where the missing ones start in `missing_ids`, and the addresses in the reply of up to
# five tensors.
BAG, ID, WEIGHT, MISSED, KEPT, MISSED_AT, PAYLOAD = range(7)
TALLY_COLUMNS = PAYLOAD + 5

# Arguments of entry points that keep their shapes, so that NUMBA_BOUNDSCHECK covers them.
Floats = Annotated[Any, types.float32[::1]]
Reals = Annotated[Any, types.float64[:, ::1]]


class Workspace:
    """The arrays of one step.

    Belongs to one step. Pages that are never touched take no memory.

    `members` lists the requests of the group in hand. The other arrays have their bags in
    [feature][member][sample] order, with the features in the plan's `order`.
    """

    def __init__(self, most_messages: int) -> None:
        self.messages = np.zeros((most_messages, interface.MESSAGE_COLUMNS), np.int64)
        self.requests = np.zeros((MAX_REQUESTS, REQUEST_COLUMNS), np.int64)
        self.leaders = np.zeros(MAX_REQUESTS, np.int64)
        self.costs = np.zeros((MAX_REQUESTS, COST_COLUMNS), np.float64)
        self.members = np.zeros(MAX_REQUESTS, np.int64)
        # Of the group in hand.
        self.count = self.samples = self.pad_ns = 0
        self.resize(0, 0, 0)

    def resize(self, ids: int, bags: int, tallies: int) -> None:
        self.tallies = np.empty((tallies, TALLY_COLUMNS), np.int64)
        self.ids = np.empty(ids, np.int64)
        self.missing_ids = np.empty(ids, np.int64)
        self.scores = np.empty(ids, np.float32)
        self.addresses = np.empty(ids, np.int64)
        self.weights = np.empty(ids, np.float32)
        self.offsets = np.empty(bags + 1, np.int64)
        self.targets = np.empty(3 * bags, np.int64)


def scratch_bytes(ids: int, bags: int) -> int:
    """About what a request touches of a workspace."""
    return 16 * (ids + bags)
