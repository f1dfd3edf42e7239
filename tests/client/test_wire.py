import pytest
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.grpc.service_pb2 import ModelInferResponse

from isotrope.client.wire import parse_infer_response

UNKNOWN_VARINT_FIELD = b"\xf8\x07\x01"


def serialize_response(outputs):
    response = ModelInferResponse(model_name="embed", raw_output_contents=outputs.values())
    for name in outputs:
        response.outputs.add(name=name, datatype="FP32", shape=[1])
    return response.SerializeToString()


@given(
    st.dictionaries(st.text(max_size=9), st.sampled_from([0, 1, 127, 128, 20_000]), max_size=4),
    st.sampled_from([b"", UNKNOWN_VARINT_FIELD]),
    st.sampled_from([b"", UNKNOWN_VARINT_FIELD]),
)
def test_outputs_match_what_protobuf_serialized(sizes, leading_field, trailing_field):
    outputs = {name: bytes([index]) * size for index, (name, size) in enumerate(sizes.items())}
    message = leading_field + serialize_response(outputs) + trailing_field
    assert parse_infer_response(message) == outputs


def test_a_truncated_response_is_rejected():
    with pytest.raises(ValueError, match="100 bytes exceeds the response"):
        parse_infer_response(serialize_response({"embedding": bytes(100)})[:-1])
