"""All that imports TensorRT or CUDA.

It runs on Python 3.8 with only numpy, TensorRT and cuda-python, so that it works in whichever interpreter
has the user's TensorRT.
"""
