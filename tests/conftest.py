import functools
import importlib.util

import pytest


@functools.cache
def has_gpu():
    try:
        from cuda.bindings import driver

        return driver.cuInit(0)[0] == 0
    except (ImportError, RuntimeError):
        return False


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("rtx") and not importlib.util.find_spec("tensorrt_rtx"):
        pytest.skip("needs tensorrt-rtx")
