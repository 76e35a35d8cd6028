"""Every metric. A `table` label only names a table of the store, and `caller` one of --access."""

from prometheus_client import ProcessCollector

from embank_server.monitoring.instruments import Histogram, Reading, Scalar

SECONDS = (
    *(0.00001, 0.000025, 0.00005, 0.0001, 0.00015, 0.00025, 0.0004, 0.0006, 0.001, 0.0015),
    *(0.0025, 0.004, 0.006, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0),
)
REQUESTS = tuple(float(2**power) for power in range(11))


class CallMetrics:
    """What a server and a router both export. `merge` says how workers' gauges are combined."""

    def __init__(self) -> None:
        self.serving = Scalar("embank_serving", "1 while health says SERVING.", merge=min)
        self.requests = Scalar(
            "embank_requests_total",
            "Answered requests, those of streams one by one.",
            "rpc",
            "code",
        )
        self.refusals = Scalar("embank_refusals_total", "Failed requests by cause.", "reason")
        self.request_seconds = Histogram(
            "embank_request_seconds",
            "From reading a request to its answer, without the time inside gRPC.",
            SECONDS,
            "rpc",
        )
        self.queue_requests = Scalar("embank_queue_requests", "Accepted, unanswered requests.")
        self.queue_bytes = Scalar("embank_queue_bytes", "Bytes of queued requests and replies.")
        self.streams = Scalar("embank_streams", "Open lookup streams.")
        self.transport = Scalar(
            "embank_transport", "1 for the transport in use.", "name", merge=max
        )
        self.caller_requests = Scalar(
            "embank_caller_requests_total", "A caller's requests, failed ones too.", "caller"
        )
        self.caller_ids = Scalar(
            "embank_caller_ids_total", "Ids in a caller's answered lookups and scores.", "caller"
        )
        self.caller_refusals = Scalar(
            "embank_caller_refusals_total",
            "A caller's failed requests, by cause.",
            "caller",
            "reason",
        )
        self.access_problems = Scalar(
            "embank_access_problems", "Mistakes in the --access file as last read.", merge=max
        )
        self._process = ProcessCollector(registry=None)

    def read(self) -> list[Reading]:
        own = [each.read() for each in vars(self).values() if isinstance(each, Scalar | Histogram)]
        return own + self._read_process()

    def _read_process(self) -> list[Reading]:
        readings = []
        for family in self._process.collect():
            sample = family.samples[0]
            merge = min if sample.name == "process_start_time_seconds" else sum
            number = Scalar(sample.name, family.documentation, merge=merge)
            number.values[()] = sample.value
            readings.append(number.read())
        return readings


class ServerMetrics(CallMetrics):
    def __init__(self) -> None:
        super().__init__()
        self.stage_seconds = Histogram(
            "embank_stage_seconds",
            "Time in one stage: decode, resolve and queue for each request, the rest for a batch.",
            SECONDS,
            "stage",
        )
        self.batch_requests = Histogram("embank_batch_requests", "Requests per batch.", REQUESTS)
        self.scan_queries = Histogram("embank_scan_queries", "Queries per scan.", REQUESTS)
        self.scan_seconds = Histogram("embank_scan_seconds", "Time of a search's scan.", SECONDS)

        self.ids = Scalar("embank_ids_total", "Ids looked up.", "table")
        self.missing_ids = Scalar("embank_missing_ids_total", "Ids not in the table.", "table")
        self.truncated_ids = Scalar("embank_truncated_ids_total", "Ids cut by max_length.", "table")
        self.padded_slots = Scalar("embank_padded_slots_total", "Rows of padded outputs.", "table")
        self.empty_slots = Scalar(
            "embank_empty_slots_total", "Rows that were only padding.", "table"
        )
        self.cache_hits = Scalar(
            "embank_gpu_cache_hits_total",
            "Rows of a host table read from the GPU's cache.",
            "table",
        )
        self.cache_misses = Scalar(
            "embank_gpu_cache_misses_total", "Rows of a host table read over the bus.", "table"
        )

        self.store_version = Scalar(
            "embank_store_version", "The version served; of several workers, the lowest.", merge=min
        )
        self.store_lag_versions = Scalar(
            "embank_store_lag_versions", "Commits in the store and not yet served.", merge=max
        )
        self.store_lag_seconds = Scalar(
            "embank_store_lag_seconds",
            "For how long the server has been behind, or unable to reach the store.",
            merge=max,
        )
        self.reload_failures = Scalar(
            "embank_reload_failures_total", "Failed attempts to load a version."
        )
        self.store_replaced = Scalar(
            "embank_store_replaced", "1 while another store is in the place of this one.", merge=max
        )
        self.erasure_overdue = Scalar(
            "embank_erasure_overdue_seconds",
            "For how long the compaction that removes erased rows has been due.",
            merge=max,
        )
        self.upserts_held = Scalar(
            "embank_upserts_held_seconds_total", "Time in which upserts waited for a compaction."
        )
        self.dropped_writes = Scalar(
            "embank_erased_writes_total", "Upserted rows dropped as their ids are erased.", "table"
        )
        self.expired_ids = Scalar(
            "embank_expired_ids_total",
            "Ids deleted as expired. Every server of the table counts them all.",
            "table",
            merge=max,
        )
        self.table_unloadable = Scalar(
            "embank_table_unloadable", "1 while the table cannot be loaded.", "table", merge=max
        )
        self.table_rows = Scalar("embank_table_rows", "Rows in the table.", "table", merge=max)
        self.table_bytes = Scalar(
            "embank_table_bytes", "Bytes of one copy of the rows and key index.", "table", merge=max
        )
        self.table_update_bytes = Scalar(
            "embank_table_update_bytes", "Bytes of updated rows, in all workers.", "table"
        )
        self.table_updated = Scalar(
            "embank_table_updated_timestamp_seconds",
            "When the table last changed.",
            "table",
            merge=min,
        )

        self.gpu = {
            name: Scalar(f"embank_gpu_{name}", meaning, "device", merge=max)
            for name, meaning in [
                ("memory_used_bytes", "Device memory in use."),
                ("memory_total_bytes", "All device memory."),
                ("cache_bytes", "Device memory that a worker's hot-row cache takes."),
                ("utilization_ratio", "The share of time in which a kernel ran. Absent on MIG."),
            ]
        }

    def read(self) -> list[Reading]:
        return super().read() + [each.read() for each in self.gpu.values()]


class RouterMetrics(CallMetrics):
    """What only a router exports. A `shard` label is an address as it was given to --shard."""

    def __init__(self) -> None:
        super().__init__()
        self.shard_up = Scalar(
            "embank_shard_up", "1 while the shard has a live replica.", "shard", merge=min
        )
        self.shard_version = Scalar(
            "embank_shard_version",
            "The newest version that the shard reported.",
            "shard",
            merge=min,
        )
        self.shard_tables = Scalar(
            "embank_shard_tables", "Tables that the shard holds.", "shard", merge=min
        )
        self.shard_seconds = Histogram(
            "embank_shard_seconds",
            "From sending the shard a lookup to its answer.",
            SECONDS,
            "shard",
        )
        self.shard_hedges = Scalar(
            "embank_shard_hedges_total", "Slow calls that were sent to more replicas.", "shard"
        )
        self.shard_holdbacks = Scalar(
            "embank_shard_holdbacks_total",
            "Lookups that read an older version because the shard lags.",
            "shard",
        )
        self.shard_reasks = Scalar(
            "embank_shard_reasks_total", "Lookups asked again at another shard's version.", "shard"
        )
