"""The jobs that need TensorRT: auto, check, reduce and build."""
