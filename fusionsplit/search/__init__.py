"""Search algorithms over a plain predicate. Nothing here knows ONNX or TensorRT."""
