"""A stateless router that makes several shards of one store look like one server."""
