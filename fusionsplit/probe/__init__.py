"""Takes a model through every step on TensorRT, in worker processes, and gives a verdict."""
