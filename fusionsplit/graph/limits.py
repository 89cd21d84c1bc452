"""The largest model that is accepted. Each limit is far above real models."""

from fusionsplit.errors import BadInput

MAX_NODES = 1_000_000
#: Protobuf's own parser gives up at about 32 levels.
MAX_NESTING = 24
MAX_TENSOR_BYTES = 64 << 30
#: Protobuf's limit for one message. Larger models keep their weights as external data.
MAX_PROTO_BYTES = (2 << 30) - 1


def check_graph_size(nodes: int, nesting: int) -> None:
    if nodes > MAX_NODES:
        raise BadInput(f"It has more nodes than the limit of {MAX_NODES:,}.")
    if nesting > MAX_NESTING:
        raise BadInput(f"Its subgraphs are nested deeper than the limit of {MAX_NESTING}.")


def check_tensor_size(name: str, size: int) -> None:
    if size > MAX_TENSOR_BYTES:
        raise BadInput(f"Tensor {name!r} is larger than the limit of {MAX_TENSOR_BYTES >> 30} GiB.")


def check_proto_size(size: int) -> None:
    if size > MAX_PROTO_BYTES:
        raise BadInput(
            "It is over the limit of 2 GiB for one ONNX file. Save it with "
            "onnx.save(..., save_as_external_data=True) and give that file's path."
        )
