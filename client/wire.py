"""Reading the tensors of a gRPC inference response without copying them.

Protobuf's parser copies each tensor twice, which is a fifth of the SDK's CPU time in bulk.
"""

from tritonclient.grpc.service_pb2 import ModelInferResponse

Outputs = dict[str, memoryview]  # the raw content of each output tensor, by name

_LENGTH_DELIMITED = 2  # the wire type of every field of the response
_RAW_CONTENT_TAG = ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER << 3 | _LENGTH_DELIMITED


def parse_infer_response(message: bytes) -> Outputs:
    """Return the outputs of the serialized `ModelInferResponse` in `message`, as views of it."""
    view = memoryview(message)
    contents = []
    other_fields = []
    start = 0
    while start < len(message):
        tag, size_start = _read_varint(message, start)
        if tag & 7 != _LENGTH_DELIMITED:  # a field of a later protocol; protobuf can skip it
            other_fields.append(view[start:])
            break
        size, value_start = _read_varint(message, size_start)
        end = value_start + size
        if end > len(message):
            raise ValueError(f"a field of {size} bytes exceeds the response")
        if tag == _RAW_CONTENT_TAG:
            contents.append(view[value_start:end])
        else:
            other_fields.append(view[start:end])
        start = end
    response = ModelInferResponse.FromString(b"".join(other_fields))
    contents += map(memoryview, response.raw_output_contents)
    return {output.name: raw for output, raw in zip(response.outputs, contents, strict=True)}


def _read_varint(message: bytes, start: int) -> tuple[int, int]:
    """Return the integer at `start`, and the index after it."""
    value = 0
    for index in range(start, start + 10):
        value |= (message[index] & 0x7F) << 7 * (index - start)
        if message[index] < 0x80:
            return value, index + 1
    raise ValueError(f"the varint at byte {start} of the response is longer than 10 bytes")
