"""What the stages of a step pass to each other. Compiled code reads and writes these records for a
whole batch, so that Python does nothing for each request.

The examples follow one request. Its schema has the features `seen` (summed, `missing` skip) and
`tags` (jagged), its batch_size is 2, and id 99 is not in its table:

    lengths   [2, 1,  0, 3]
    ids       [7, 99, 4,  5, 6, 8]
"""

from enum import IntEnum, auto
from typing import Annotated

from embank_kernels.cpu.ops.coding import Coder
from embank_kernels.pooling import PoolColumns
from embank_kernels.records import Byte, Float32, Inline, Record, Ref, Span
from embank_server.transport.interface import Arrival, Reply


class Range(Record):
    start: int
    end: int


# A plan.


class OutputKind(IntEnum):
    POOLED = 0
    VALUES = auto()  # Each row, decoded.
    CODES = auto()  # Each row, as its codes, its scale and its bias.
    RECODED = auto()  # Each row, decoded and then coded in the reply's 8 bits.
    SCORES = auto()


class Policy(IntEnum):
    """What stands in for a missing id: `Missing` in lookup.proto."""

    ERROR = 0
    ZERO = auto()
    SKIP = auto()
    FALLBACK = auto()


class Padding(IntEnum):
    """What becomes of `padding_id`."""

    UNSET = 0
    LEFT_OUT = auto()
    ZEROS = auto()


class Part(IntEnum):
    """The tensors that a reply may have for one feature."""

    VALUES = 0  # Or codes, or scores.
    SCALES = auto()
    BIASES = auto()
    LENGTHS = auto()
    SCORED_IDS = auto()
    MISSING_IDS = auto()


ROW_PARTS = 3  # The first three have an entry for each row.


class Options(Record):
    """One feature of a plan. A number that was not set is 0."""

    table: int  # The position of its Descriptor.
    dense_rows: int  # Of a dense table. A missing id below this has been erased.
    is_shared: bool
    is_weighted: bool
    missing: Policy
    fallback_id: int
    padding: Padding
    padding_id: int
    max_length: int
    keeps_last: bool
    reports_missing: bool
    # A batch has its bags feature by feature, and this many of each sort come before this one.
    per_sample_ahead: int
    shared_ahead: int
    # Its output.
    kind: OutputKind
    format: int  # The `number` of its table's RowFormat, ...
    reply_format: int  # ... and of its values' in the reply.
    dim: int
    stride: int  # The bytes of a row in the table, ...
    row_bytes: Annotated[Span[int], Inline(ROW_PARTS)]  # ... and by Part, those in the reply.
    padded_length: int
    pads_left: bool
    metric: int  # Its position in METRICS.
    top_k: int


class Counted(IntEnum):
    """What the first axis of a reply's tensor counts."""

    ONE = 0
    SAMPLES = auto()
    RETURNED = auto()  # As in a feature's Findings.
    MISSED = auto()


class Op(IntEnum):
    LITERAL = 0  # Bytes that every reply has.
    COUNT = auto()  # A count, as a varint.
    GAP = auto()  # A tensor's data.
    OPEN = auto()  # The size of a nested message, which goes on up to its CLOSE.
    CLOSE = auto()


class Piece(Record):
    """One stretch of a reply. The lengths of `tags` are a GAP: 4 `unit_bytes` for each of SAMPLES,
    in the `part` LENGTHS of `feature` 1."""

    op: Op
    literal: Range  # In the plan's `literals`.
    counted: Counted
    unit_bytes: int
    feature: int
    part: Part


class Costs(Record):
    """What admission needs to know of a plan, in bytes."""

    features: int
    fixed: float  # Of a reply's tensors: once, ...
    per_sample: float  # ... for each sample, ...
    per_id: float  # ... and at most for each id.
    read_per_id: float


class Share(Record):
    """As `catalog.Share`."""

    partitions: int
    is_keyed: bool
    held: Range


class PlanRecord(Record):
    """What kernels read of a `Plan`."""

    features: Span[Options]  # In the schema's order.
    order: Span[int]  # Their positions, in the order in which a batch has their bags.
    shares: Span[Share]  # For each feature; empty if all their tables are here whole.
    pooled: Span[PoolColumns]  # The features at the head of `order`, which are pooled together.
    shared_pooled: Span[PoolColumns]  # Those at the head of the shared ones.
    per_sample_features: int
    is_coded: bool  # Whether the reply's dtype has 8 bits.
    is_fp16: bool
    query_dim: int  # How many values of `queries` a request has for each sample.
    pieces: Span[Piece]  # Of a reply.
    literals: Span[Byte]
    costs: Costs


# A request.


class State(IntEnum):
    """What has become of a request. The fields of `Request.fault` that go with it are named."""

    OK = 0
    UNUSUAL = auto()  # Protobuf must parse it: typed numbers, repeated or unknown fields, damage.
    EARLY = auto()  # Its version is yet to come.
    UNPLANNED = auto()  # Its plan is yet to be compiled.
    HEAVY = auto()  # It would hold up the others.
    SEARCH = auto()  # A scan answers it; see `search/`.
    GONE = auto()
    EXPIRED = auto()
    SHED = auto()
    NO_ROOM = auto()
    GROUP_FAILED = auto()
    TOO_MANY = auto()
    NEEDLESS_SEED = auto()
    BAD_QUERY_COUNT = auto()
    BAD_QUERY = auto()  # position
    BAD_BAG_COUNT = auto()
    BAD_LENGTHS = auto()
    BAD_WEIGHT_COUNT = auto()  # count
    BAD_WEIGHT = auto()  # feature, position
    WRONG_SHARD = auto()  # feature, id
    UNKNOWN_FALLBACK = auto()  # feature, id
    UNKNOWN_ID = auto()  # feature, id
    REPLY_TOO_LARGE = auto()
    NO_CODE = auto()  # feature
    PAST_FP16 = auto()
    TWO_REQUESTS = auto()
    BROKEN_BUNDLE = auto()  # position
    HUGE_BUNDLE = auto()

    @property
    def is_set_aside(self) -> bool:
        """Whether it leaves the step, to come back when it is ready or be answered elsewhere."""
        return self in (State.UNUSUAL, State.EARLY, State.UNPLANNED, State.HEAVY, State.SEARCH)

    @property
    def ends_stream(self) -> bool:
        """Whether its whole message is refused."""
        return self in (State.BROKEN_BUNDLE, State.HUGE_BUNDLE)


class Fault(Record):
    feature: int  # Its position in the schema.
    id: int
    position: int  # Of the value in its tensor, or of the byte in its message.
    count: int  # How many there should be.


class Buffer(Record):
    """Numbers or bytes where they arrived, at any alignment."""

    address: int
    count: int
    item_bytes: int


class Findings(Record):
    """What became of one feature's ids. `seen` has missed 1, and returns 2."""

    missed: int
    has_unknown: bool  # Whether one of those had not been erased from a dense table, ...
    first_unknown_id: int  # ... and which came first.
    lacks_fallback: bool
    truncated: int  # By `max_length`.
    returned: int  # Those that are left after `top_k` too.


class Tally(Record):
    """One feature of one member. `tags` has the bags from 2 to 4, and the ids from 3 to 6."""

    bags: Range  # In the request's `lengths`.
    ids: Range
    first_weight: int
    found: Findings
    first_missing: int  # Where `Work.missing_ids` lists them.
    parts: Annotated[Span[int], Inline(len(Part))]  # The address of each in the reply.


class Seconds(Record):
    """The stages that `report_stage_times` reports."""

    decode: float
    resolve: float
    queue: float
    lookup: float


class GroupKey(Record):
    """Requests that agree in this share a plan and a snapshot. Versions are unsigned."""

    schema: Buffer
    reply_dtype: int  # A DType.
    version: int
    min_version: int


class Request(Record):
    reply: Reply
    state: State
    fault: Fault
    row: int  # Its own position in `Work.requests`.
    message: Ref[Arrival]
    start: int  # Its first byte in the message.
    is_tagged: bool  # Whether it came on a stream, ...
    tag: int  # ... and under which tag.
    deadline_ns: int
    body: Buffer  # The LookupRequest.
    key: GroupKey
    group: int  # Or NO_GROUP.
    batch_size: int
    ids: Buffer
    lengths: Buffer
    weights: Buffer
    queries: Buffer
    has_seed: bool
    seed: int  # Of stochastic rounding.
    erased_at: int  # For its reply.
    wants_times: bool
    seconds: Seconds
    tallies: Span[Tally]  # Of a member, in the schema's order.
    tensor_bytes: float  # Of its reply: at most, until it is sized. A float cannot overflow.


NO_GROUP = -1


# A turn.


class Group(Record):
    """`decode` finds the key, and Python the rest."""

    key: GroupKey
    state: State  # That of its requests, unless OK.
    costs: Costs


class Turn(Record):
    """The limits of one turn. A request that is alone may exceed them."""

    work_bytes: int  # Those that the kernels touch.
    entries: int  # Ids, bags and features.
    reply_bytes: int
    message_bytes: int


class Moments(Record):
    """When a group reached each stage, by `time.monotonic_ns`."""

    started: int
    rebatched: int
    resolved: int
    framed: int
    ended: int
    pad_ns: int  # How much of the last stage was padding.


class Work(Record):
    """The memory of one step. Pages that are never touched take none."""

    # Settings.
    turn: Turn
    takes_heavy: bool
    is_bare: bool  # Whether the batch gives each tensor its own memory, and nothing is framed.
    max_wait_ns: int
    max_ids: int
    max_reply_bytes: int

    # The turn. Only the first items of each span count.
    messages: Span[Arrival]
    message_count: int
    requests: Span[Request]
    request_count: int
    most_requests: int
    groups: Span[Group]
    group_count: int
    newest_version: int
    started_ns: int
    decode_ns: int  # For each request.
    is_admitted: bool
    answered: int
    answered_ids: int

    # The group in hand.
    group: int
    version: int
    erased_at: int  # As in a LookupResponse.
    members: Span[Ref[Request]]
    member_count: int
    samples: int  # Of all members.
    is_counted: bool  # Whether the tables' counters have its ids. It may be resolved again.
    moments: Moments
    tallies: Span[Tally]  # Room for the members'.

    coder: Ref[Coder]  # On the CPU, like the next.
    past_fp16: int  # Not 0 if some member has a value that is too large for fp16.

    # Its bags, in [feature][member][sample] order. After `resolve`, the request alone gives:
    offsets: Span[int]  # [0, 1, 2, 2, 5]: where each bag starts.
    ids: Span[int]  # [7, 4, 5, 6, 8]
    addresses: Span[int]  # Of the row of each.
    weights: Span[Float32]
    scores: Span[Float32]
    missing_ids: Span[int]  # [99]
    targets: Span[int]  # Where the bags of the feature in hand go in the replies.
