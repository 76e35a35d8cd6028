import numpy as np
import pytest

from embank.protobuf.wire import encode_tensor
from embank.v1 import lookup_pb2 as pb
from embank.v1 import tensor_pb2
from embank.v1.tensor_pb2 import Tensor
from harness.raw import answers, bundle, failure, lookup_request
from tests.server.rpc.model import ROWS, TABLES


def request(ids=(1,), lengths=(1,), batch_size=1, fields=None, **options):
    made = lookup_request([{"name": "x", "table": "fp32", **options}], ids, lengths, batch_size)
    for name, value in (fields or {}).items():
        made.ClearField(name)
        made.MergeFrom(pb.LookupRequest(**{name: value}))
    return made


def with_unknown_option():
    made = request()
    made.schema.features[0].MergeFromString(b"\xf8\x01\x01")
    return made


def floats(*values):
    return {"weights": Tensor(floats=values)}


def scoring(*others, queries=(1, 2, 3, 4), **options):
    features = [{"name": "x", "table": "fp32", "output": pb.OUTPUT_SCORES, **options}, *others]
    bags = [1] * len(features)
    return lookup_request(features, bags, bags, queries=Tensor(floats=queries))


INVALID = {
    "no features": pb.LookupRequest(),
    "feature 0 of the schema has no name": request(name=""),
    "two features named 'fp32'": lookup_request([{"name": "fp32"}] * 2, [], [0, 0]),
    "'x': output is 99": request(output=99),
    "'x': missing is 9": request(missing=9),
    "'x' sets field 31": with_unknown_option(),
    "'x': weighted does not apply to output jagged": request(
        weighted=True, output=pb.OUTPUT_JAGGED
    ),
    "'x': weighted does not apply to output max": request(weighted=True, output=pb.OUTPUT_MAX),
    "'x': top_k applies to output scores, not to sum": request(top_k=1),
    "'x': metric applies to output scores": request(metric=pb.METRIC_DOT),
    "'x': metric is 9": scoring(metric=9),
    "'x': top_k is 0": scoring(top_k=0),
    "'x': max_length does not apply to output scores": scoring(max_length=3),
    "'x': padding_id does not apply to output scores": scoring(padding_id=0),
    "'x': shared does not apply to output scores": scoring(shared=True),
    "'fp32': shared does not apply to a query": scoring({"name": "fp32", "shared": True}),
    "scores must come first": scoring({"name": "fp32", "output": "OUTPUT_SCORES"}, output=0),
    "at most one pooled feature": scoring({"name": "fp32"}, {"name": "y", "table": "fp32"}),
    "table 'fp16' has dim 3, but table 'fp32' has dim 4": scoring({"name": "fp16"}, queries=()),
    "dtype float16 does not apply": request(
        output="OUTPUT_SCORES", fields={"dtype": "D_TYPE_FP16"}
    ),
    "queries has 3 values and needs 4: table 'fp32' has dim 4": scoring(queries=(1, 2, 3)),
    "queries has 0 values and needs 4": scoring(queries=()),
    "value 2 of query 0 is inf": scoring(queries=(1, 2, np.inf, np.nan)),
    "queries has 4 values, but a feature gives the queries": scoring({"name": "fp32"}),
    "queries has 4 values, but no feature has output scores": scoring(output=pb.OUTPUT_SUM),
    "'x': output padded needs max_length": request(output=pb.OUTPUT_PADDED),
    "'x': max_length is 0": request(max_length=0),
    "'x': keep last needs max_length": request(keep=tensor_pb2.KEEP_LAST),
    "'x': side left applies to output padded": request(side=tensor_pb2.SIDE_LEFT),
    "'x': missing fallback needs fallback_id": request(missing=pb.MISSING_FALLBACK),
    "'x': fallback_id 0 does not apply": request(fallback_id=0),
    "'x': quantized does not apply to output sum": request(quantized=True, table="uint8"),
    "table 'fp32', which is fp32": request(quantized=True, output=pb.OUTPUT_JAGGED),
    "'x': lengths[1] is -2, which is negative": request([], [2, -2], 2),
    "'x': lengths[1] is 5, which runs past": request([1, 2], [1, 5], 2),
    "'x': lengths[0] is 4611686018427387904": request([], [2**62] * 4, 4),
    "lengths add up to 1, but there are 2 ids": request([1, 2]),
    "lengths has 1 entries and needs 4294967295": request(batch_size=2**32 - 1),
    "lengths has 2 entries and needs 1": request([1, 2], [1, 1], 2, shared=True),
    "weights has 1 entries, but no feature is weighted": request(fields=floats(1)),
    "weights has 0 entries, but the weighted features ('x') have 1 ids": request(weighted=True),
    "'x': weights[1] is nan": request([1, 2], [2], weighted=True, fields=floats(1, np.nan)),
    "ids has dtype float32": request(fields={"ids": Tensor(floats=[1])}),
    "ids has 7 bytes": request(fields={"ids": Tensor(dtype="D_TYPE_INT64", data=bytes(7))}),
    "ids has data but no dtype": request(fields={"ids": Tensor(data=bytes(8))}),
    "ids has shape [2] but 1 elements": request(fields={"ids": Tensor(shape=[2], ints=[1])}),
    "ids has shape [1, 1]": request(fields={"ids": encode_tensor(np.ones((1, 1), np.int64))}),
    "ids sets more than one": request(
        fields={"ids": Tensor(dtype="D_TYPE_INT64", data=bytes(8), ints=[1])}
    ),
    "dtype is int8": request(fields={"dtype": tensor_pb2.D_TYPE_INT8}),
    "min_version 1 is below version 2": request(fields={"version": 2, "min_version": 1}),
}
NOT_FOUND = {
    "'x': no table 'nope'": request(table="nope"),
    f"'x': id {ROWS} is not in table 'fp32'": request([ROWS]),
    "'x': id -1 (18446744073709551615 as uint64)": request([-1]),
    "'x': id 5 is not in table 'keyed/uint8'": request([5], table="keyed/uint8"),
    "'x': fallback_id 99 is not in": request(missing=pb.MISSING_FALLBACK, fallback_id=99),
}


@pytest.mark.parametrize("cause", [*INVALID, *NOT_FOUND])
def test_a_malformed_request_is_told_the_cause(stub, cause):
    refused = failure(stub.Lookup, (INVALID | NOT_FOUND)[cause])
    assert refused.code == ("INVALID_ARGUMENT" if cause in INVALID else "NOT_FOUND")
    assert cause in refused.message


def test_malformed_requests_harm_none_of_their_batch(stub):
    bad = INVALID | NOT_FOUND
    mixed = [each for one in bad.values() for each in (one, request([7]))]
    by_tag = answers(stub.LookupStream(iter([bundle(*mixed)])))
    for number, cause in enumerate(bad):
        assert cause in by_tag[2 * number].error.message
        assert (
            by_tag[2 * number + 1].response.pooled.values.data == TABLES["fp32"].rows[7].tobytes()
        )


def test_errors_carry_a_reason_and_details_for_programs(stub):
    refused = failure(stub.Lookup, request([ROWS]))
    assert refused.reason == "ID_NOT_FOUND"
    assert refused.metadata == {"feature": "x", "table": "fp32", "id": str(ROWS)}


@pytest.mark.parametrize("rpc", ["Lookup", "Score", "Convert", "Rebatch", "Pad", "ListTables"])
def test_bytes_that_are_no_message_are_invalid(stub, rpc):
    refused = failure(stub.channel.unary_unary(f"/embank.v1.Embeddings/{rpc}"), b"\x0a\xff")
    assert (refused.code, refused.reason) == ("INVALID_ARGUMENT", "INVALID_REQUEST")


def test_a_strange_name_stays_text_and_never_becomes_a_label(server, stub):
    name = "../\n\x1b[2J\N{SNOWMAN}" * 5000
    refused = failure(stub.Lookup, request(name=name, table=name))
    assert (refused.code, refused.reason) == ("NOT_FOUND", "TABLE_NOT_FOUND")
    assert refused.message.isprintable()
    labels = {each.labels["table"] for each in server.samples() if "table" in each.labels}
    assert labels == TABLES.keys()
