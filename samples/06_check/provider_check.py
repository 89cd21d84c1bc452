"""onnxruntime's TensorRT provider as the oracle: exit 0 if TensorRT runs the whole candidate, and rightly.

Written from onnxruntime's documentation; it has not been run with the TensorRT provider.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

PROVIDER = "TensorrtExecutionProvider"
TOLERANCE = 0.01
CANNOT_RUN = 126

if PROVIDER not in onnxruntime.get_available_providers():
    print(f"This onnxruntime has no {PROVIDER}.")
    sys.exit(CANNOT_RUN)

path = Path(sys.argv[-1])
# The provider stays on profile 0.
profile = json.loads(Path(os.environ["FUSIONSPLIT_CANDIDATE"]).read_bytes())["profiles"][0]
settings = {
    f"trt_profile_{bound}_shapes": ",".join(
        f"{name}:{'x'.join(map(str, shapes[index]))}"
        for name, shapes in profile.items()
        if shapes[0] != shapes[2]
    )
    for index, bound in enumerate(["min", "opt", "max"])
}
if os.environ["FUSIONSPLIT_PLUGIN_LIBRARY"]:
    settings["trt_extra_plugin_lib_paths"] = os.environ["FUSIONSPLIT_PLUGIN_LIBRARY"]

# The reference is the same model on the CPU, with its barriers as plain identities.
model = onnx.load(path)
for node in model.graph.node:
    if node.op_type == "FusionBarrier":
        node.op_type, node.domain = "Identity", ""
        del node.attribute[:]
reference = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
types = {
    value.name: onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
    for value in model.graph.input
}

with tempfile.TemporaryDirectory() as folder:
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(Path(folder, "trace"))
    session = onnxruntime.InferenceSession(path, options, [(PROVIDER, settings)], enable_fallback=False)
    rng = np.random.default_rng(0)
    for index in (1, 0, 2):
        # Replace these with inputs that make sense to your model.
        feeds = {name: rng.random(shapes[index]).astype(types[name]) for name, shapes in profile.items()}
        for actual, expected in zip(session.run(None, feeds), reference.run(None, feeds), strict=True):
            error = np.linalg.norm(actual.astype(float) - expected)
            if not error <= TOLERANCE * np.linalg.norm(expected.astype(float)):
                sys.exit("Wrong results.")
    events = json.loads(Path(session.end_profiling()).read_bytes())

# A model that TensorRT refuses still gives right results, from another provider. That is no pass.
used = {event["args"]["provider"] for event in events if "provider" in event.get("args", {})}
if used != {PROVIDER}:
    sys.exit(f"Fell back: the nodes ran on {sorted(used)}.")
