"""The tables that describe a batch to the GPU, and the meaning of their columns.

A segment is one feature of one request. Ids keep the order in which they arrived, request by
request. Bags and slots are in [feature][request] order, with the features in the plan's `order`.
A slot is one row of a jagged, padded or scored feature.
"""

from embank_server.lookup import features as fs

# A feature's row starts with its `Plan.options`.
(
    PADDED_LENGTH,
    PADS_LEFT,
    HAS_SLOTS,
    # Its table, at the batch's version. Those that are not counts are addresses, or 0.
    BASE_NUMBER,
    IS_ON_HOST,
    ROWS,
    ROW_COUNT,
    STRIDE,
    KEY_SLOTS,
    KEY_CAPACITY,
    UPDATE_SLOTS,
    UPDATE_CAPACITY,
    CACHED_ROWS,
    CACHE_SLOTS,
    CACHE_CAPACITY,
    FEATURE_COLUMNS,
) = range(fs.OPTION_COLUMNS, fs.OPTION_COLUMNS + 16)

# After the requests' segments, each feature has one more that holds its fallback id, if any.
(
    FIRST_ID,
    ID_COUNT,
    IDS,  # An address, as are WEIGHTS and LENGTHS.
    ID_BYTES,
    WEIGHTS,
    LENGTHS,
    LENGTH_BYTES,
    FIRST_BAG,
    BAG_COUNT,
    FIRST_SLOT,
    # What the GPU reports.
    MISSED,
    FIRST_MISSING_ID,
    BAD_WEIGHT,  # The position of the first, or else ID_COUNT.
    PRESENT,  # Ids that are neither skipped nor left out as padding.
    KEPT,  # Those within max_length.
    RETURNED,  # Those within top_k.
    CACHE_HITS,
    CACHE_MISSES,
    SEGMENT_COLUMNS,
) = range(19)

# A move copies one tensor into its reply, in words of 8 bytes that are aligned at the target.
FIRST_WORD, SOURCE, TARGET, MOVE_COLUMNS = range(4)

# The areas of a batch's memory. Up to SEGMENTS they are copied in, and from there up to REPLIES
# they are copied out. The rest exist only on the GPU.
(
    FEATURES,
    JOBS,
    MOVES,
    BUFFERS,  # The ids, lengths and weights of each request, as they arrived.
    QUERIES,
    SEGMENTS,
    SCORES,
    SCORED_IDS,
    SCORED_LENGTHS,
    REPLIES,
    # For each id.
    ADDRESSES,
    WIDE_IDS,
    FACTORS,  # Its weight.
    RANKS,  # How many of its segment's ids before it are present.
    MISSING_IDS,
    # For each bag.
    STARTS,
    ENDS,
    FIRST_SLOTS,
    KEPT_LENGTHS,  # int32, and 0 for a pooled bag.
    SLOTS,  # The address of each.
    TENSORS,  # Each output of the batch in one aligned piece.
    AREAS,
) = range(22)

# Where a tensor of a reply comes from: TENSORS, KEPT_LENGTHS, MISSING_IDS, or else the host.
FROM_HOST = -1
