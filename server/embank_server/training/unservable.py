"""Shardings under which TorchRec's outputs are not what a server makes of the same rows."""

from typing import Any


def why_unservable(collection: Any, table: Any) -> str | None:
    """`table` is a kernel's config of one shard of the sharded `collection`."""
    sharding = collection.module_sharding_plan[table.name].sharding_type
    if sharding == "data_parallel" and getattr(collection, "_skip_data_parallel_grad_sync", False):
        return (
            "is data-parallel under mark_data_parallel_skip_grad_sync, so each rank trains a "
            "different copy"
        )
    is_mean = table.pooling.value == "MEAN"
    if is_mean and sharding == "grid_shard" and table.local_rows < table.num_embeddings:
        return "is a mean under grid sharding, where TorchRec divides each part of a bag by itself"
    # For a mean that is sharded by rows, TorchRec divides the whole output of the collection, but
    # for the features of the sums that are sharded by rows.
    by_rows = getattr(collection, "_pooling_type_to_rs_features", {})
    if "MEAN" not in by_rows:
        return None
    needs_dividing = is_mean and sharding in ("row_wise", "table_row_wise")
    if needs_dividing and table.is_weighted:
        return (
            "is a weighted mean that is sharded by rows, where TorchRec divides by the sum of the "
            "weights and a server by the number of ids"
        )
    if any((name in by_rows.get("SUM", ())) == needs_dividing for name in table.feature_names):
        return (
            "is in a collection with a mean that is sharded by rows, where TorchRec divides the "
            "wrong bags unless all tables are sharded by rows and no feature is both sum and mean"
        )
    return None
