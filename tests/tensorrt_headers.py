"""TensorRT's headers are not on PyPI. FUSIONSPLIT_TEST_HEADERS lists their folders, separated as in PATH."""

import os
from pathlib import Path

from fusionsplit.native import find_headers

_FOLDERS = filter(None, os.environ.get("FUSIONSPLIT_TEST_HEADERS", "").split(os.pathsep))
HEADERS = [find_headers(Path(each)) for each in _FOLDERS]
NO_HEADERS = "needs TensorRT's headers: set FUSIONSPLIT_TEST_HEADERS"
