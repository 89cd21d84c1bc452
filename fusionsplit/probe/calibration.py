"""INT8 calibration caches, whose scales are looked up by tensor name."""

from pathlib import Path

import onnx

from fusionsplit.graph import marks
from fusionsplit.probe.traced import all_nodes


def calibration_for(path: str, proto: onnx.ModelProto) -> bytes:
    """The cache, with the tensor on one side of each barrier given the scale of that on the other."""
    header, *lines = Path(path).read_bytes().splitlines() or [b""]
    scales = dict(line.rsplit(b": ", 1) for line in lines if b": " in line)
    for node in filter(marks.is_barrier, all_nodes(proto.graph.node)):
        sides = [node.input[0].encode(), node.output[0].encode()]
        for known, other in (sides, sides[::-1]):
            if known in scales:
                scales.setdefault(other, scales[known])
    return b"".join(line + b"\n" for line in [header, *map(b": ".join, scales.items())])
