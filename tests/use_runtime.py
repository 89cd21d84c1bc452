"""A user's program, for test_run_failures.py: ENGINES ORIGINAL."""

import sys

import numpy as np
import onnxruntime

import fusionsplit


class OnDevice:
    """To the stand-in driver, host memory is device memory."""

    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__array_interface__


session = onnxruntime.InferenceSession(sys.argv[2])
with fusionsplit.Runtime(sys.argv[1]) as model:
    for batch, wrap in [(1, np.asarray), (9, np.asfortranarray), (3, OnDevice), (7, np.ndarray.tolist)]:
        inputs = dict(
            zip("xz", np.random.default_rng(0).standard_normal((2, batch, 4), np.float32), strict=True)
        )
        for name, value in model({name: wrap(value) for name, value in inputs.items()}).items():
            print(name, "right" if np.allclose(value, session.run([name], inputs)[0]) else "wrong")
    for bad in ({"x": inputs["x"]}, dict.fromkeys("xz", np.zeros((10, 4), np.float32))):
        try:
            model(bad)
        except fusionsplit.BadInput:
            print("refused")
