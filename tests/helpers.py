import json
import subprocess
import sys
from pathlib import Path

from fusionsplit.profiles import ShapeRange

ROOT = Path(__file__).parent.parent
CASES = json.loads((ROOT / "tests/cases/cases.json").read_text())


def case_path(name):
    return ROOT / "tests/cases" / f"{name}.onnx"


def case_profiles(name):
    return [
        {tensor: ShapeRange(*map(tuple, shapes)) for tensor, shapes in profile.items()}
        for profile in CASES[name]["profiles"]
    ]


def cli(*arguments, **options):
    """Run the command as a user does."""
    command = [sys.executable, "-m", "fusionsplit", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", **options)
