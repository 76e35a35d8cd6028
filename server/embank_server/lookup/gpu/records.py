"""What describes a batch to a GPU. The host's compiled code and Triton both go by these records.

A segment is one feature of one member. Ids keep the order in which they arrived, member by member.
Bags and slots are in [feature][member] order, with the features in the plan's `order`. A slot is
one row of a jagged, padded or scored feature. The request of `lookup/records.py`, alone, has:

    segment  first_id  id_count  first_bag  bag_count  first_slot
    seen     0         3         0          2          0
    tags     3         3         2          2          0

and after the `rebatch` kernel, which has moved 4 into the place of the skipped 99:

    ids      [7, 4, 4,  5, 6, 8]
    starts   [0, 1,  3, 3]
    ends     [1, 2,  3, 6]

Addresses are the GPU's, unless a comment says otherwise.
"""

from enum import IntEnum, auto
from typing import Annotated

from embank_kernels.gpu.launching.commands import Binary, Functions
from embank_kernels.gpu.pooling import Entry as PoolEntry
from embank_kernels.records import Inline, Record, Ref, Span
from embank_server.engine.devices.cuda.bases import Whereabouts
from embank_server.engine.tables.descriptors import Index
from embank_server.lookup.records import ROW_PARTS, Buffer, Findings, Options, Piece, Range

# A plan.


class Origin(IntEnum):
    """Where a tensor of a reply comes from."""

    OUTPUTS = 0  # This and the next two are fields of `Areas`.
    KEPT_LENGTHS = auto()
    MISSING_IDS = auto()
    HOST = auto()


class Tensor(Record):
    piece: Piece  # A GAP.
    origin: Origin


class Pooling(Record):
    """One launch, for the sums or the maxima of one format in one pooled tensor."""

    binary: Binary
    first: int  # The position of the tensor's first feature.
    total_dim: int
    entries: Range  # In the plan's `pool_entries`.
    most_words: int
    value_format: int


class Gathered(Record):
    """A jagged or padded feature, and its `gathering.JobShape`."""

    position: int
    row_words: int
    program_words: int
    width: int


class Gathering(Record):
    """One launch, for the features that have one format and dtype, or for all that keep codes."""

    binary: Binary
    keeps_codes: bool
    value_format: int
    features: Range  # In the plan's `gathered`.


class Coded(Record):
    """A feature whose values get 8 bits. A pooled one has some columns of its tensors."""

    position: int
    first: int  # The position of the feature that its tensors go by.
    column: int
    scale_column: int


class CodeLimits(Record):
    """As `codecs.code_limits` gives them."""

    largest: int
    fraction_bits: int
    lowest_power: int


class GpuPlanRecord(Record):
    tensors: Span[Tensor]
    poolings: Span[Pooling]
    pool_entries: Span[PoolEntry]
    gatherings: Span[Gathering]
    gathered: Span[Gathered]
    coded: Span[Coded]
    limits: CodeLimits
    query_pitch: int  # 0 for a plan without scores.
    find: Binary
    rebatch: Binary
    pad: Binary
    prepare_queries: Binary
    score: Binary
    code: Binary
    move: Binary


# A batch.


class Table(Record):
    """A table at the batch's version."""

    base: Whereabouts
    rows: int
    stride: int
    key_capacity: int
    updates: Index


class Feature(Record):
    options: Options
    table: Table
    outputs: Annotated[Span[int], Inline(ROW_PARTS)]  # By Part, that of all members in one piece.
    values: int  # Where its values are written: the output, or fp32 that is still to be coded.


class Segment(Record):
    """After the members' segments, each feature has one more, for its fallback id if it has one."""

    first_id: int  # In the batch.
    ids: Buffer
    weights: int
    first_bag: int
    lengths: Buffer
    first_slot: int
    # What the GPU reports.
    found: Findings
    kept: int  # The ids within `max_length`.
    is_out_of_range: bool  # Whether it has a value that the reply's dtype cannot hold.
    cache_hits: int
    cache_misses: int


class Move(Record):
    """Copies one tensor of one member into its reply, in words that are aligned at the target."""

    first_word: int  # Among those of all moves.
    source: int
    target: int  # 0 if it has nothing to do, and `source` if it only checks.
    checked_bytes: int  # Its size if it must be finite fp16, and otherwise 0.
    flag: int  # See `flag_of`.


class Areas(Record):
    """Where each part of a batch's memory starts. Those that are copied lie alike on both sides."""

    # Copied in, behind the Trip.
    features: int
    pool_entries: int
    jobs: int
    coding_jobs: int  # In [feature][member] order.
    moves: int  # In [tensor][member] order.
    buffers: int  # The ids, lengths and weights of each member, as they arrived.
    queries: int
    # Copied in and out.
    segments: int
    # Copied out, the first four only for scores.
    kept_lengths: int  # int32 for each bag, and 0 for a pooled one.
    slots: int  # The address of each one's row.
    scored_ids: int
    scores: int
    replies: int
    # Only on the GPU. For each id:
    addresses: int
    ids: int  # As int64.
    weights: int
    ranks: int  # How many of its segment's ids before it have not been left out.
    missing_ids: int
    # For each bag:
    starts: int
    ends: int
    first_slots: int
    # The rest.
    prepared_queries: int
    uncoded: int
    outputs: int


class Trip(Record):
    """One batch's round trip. It lies at the start of the batch's memory."""

    version: int
    feature_count: int
    member_count: int  # Including those that fail on the way.
    id_count: int  # Including the fallback ids.
    bag_count: int
    slot_count: int
    move_count: int
    word_count: int
    has_outputs: bool  # False if a reply may be too large. The trip then only finds true sizes.
    areas: Areas


# A step.


class Seat(Record):
    """What a member has of a trip."""

    number: int
    room: Range  # For its reply.


class Memory(Record):
    address: int
    size_bytes: int


class Lane(Record):
    """What one step sends its batches through."""

    driver: Ref[Functions]
    stream: int
    event: int
    spin_bytes: int  # A smaller batch is waited for on a busy core, since waking up takes time.
    pinned: Memory  # At the host's address.
    device: Memory
    loan: Span[int]  # Of the pinned memory.
    commands: Span[int]

    # The batch in hand.
    bare_tensors: Span[int]  # With `Work.is_bare`, the address of each, once they are made.
    trip: Trip
    seats: Span[Seat]  # By `Request.row`.
    sent_bytes: int  # The copy in ends here, ...
    pinned_bytes: int  # ... the copy out here, ...
    device_bytes: int  # ... and the batch's memory here.
    reply_bytes: int
    command_words: int
    status: int  # The driver's.
    returned_ns: int

    # For the hot-row cache: a base's number and an id, for each of `sampled` ids.
    samples: Span[int]
    samples_wanted: int
    sampled: int
