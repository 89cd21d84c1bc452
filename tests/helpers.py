import json
import os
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


def auto(name, folder, *flags, variables=None):
    """Run `auto` on a case, as it was recorded: the finished process, and the report if there is one."""
    (folder / "profiles.json").write_text(json.dumps(CASES[name]["profiles"]))
    arguments = [case_path(name), "--profiles", folder / "profiles.json", "--noTF32", "-o", folder / "out"]
    result = cli("auto", *arguments, *flags, env={**os.environ, **(variables or {})})
    (folder / "auto.log").write_text(result.stderr + result.stdout, encoding="utf-8")
    report = folder / "out/report.json"
    return result, json.loads(report.read_text()) if report.exists() else None


def on_path(folder):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def stand_in(**fault):
    """The variables under which tests/standin takes the place of TensorRT and the GPU."""
    return {
        "PYTHONPATH": on_path(ROOT / "tests/standin"),
        "FUSIONSPLIT_TENSORRT": "tensorrt",
        "STANDIN_FAULT": json.dumps(fault),
    }


def script(path, *arguments, **options):
    command = [sys.executable, str(path), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", **options)
