"""Find and place the barriers that stop TensorRT from fusing an ONNX model wrongly."""

__version__ = "0.1.0"
