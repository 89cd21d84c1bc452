"""report.json, format 1. docs/report.md describes each key."""

import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from fusionsplit.errors import BadInput
from fusionsplit.profiles import Profile, ShapeRange
from fusionsplit.settings import Settings
from fusionsplit.verdict import Verdict

FORMAT = 1
FILE_NAME = "report.json"


@dataclass(frozen=True)
class Stage:
    #: Paths are relative to the report's folder.
    model: str
    profiles: list[Profile]
    shape_inputs: list[str] = field(default_factory=list)
    #: The engine that was confirmed.
    engine: str | None = None


@dataclass(frozen=True)
class ProbeRecord:
    phase: str
    #: What was built, in words.
    subject: str
    nodes: int
    status: str
    step: str | None
    signature: str
    seconds: float
    log: str | None = None
    number: int = 0
    #: One for each stage; none for runs of an engine that was already built.
    builds: int = 1
    #: Whether it was the whole model, or one of its stages, and not a window.
    whole: bool = False


@dataclass(frozen=True)
class _Versioned:
    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=1, allow_nan=False) + "\n"


@dataclass(frozen=True)
class Check(_Versioned):
    """What `check` and `build` found."""

    status: Literal["healthy", "failing"]
    verified: Literal["run", "build", "command"] | None
    profiles: list[Profile]
    shapes_guessed: bool
    environment: dict[str, Any]
    verdict: Verdict
    passing_runs: int
    diagnosis: dict[str, str] | None
    notes: list[str]


@dataclass(frozen=True)
class Report(_Versioned):
    status: Literal["healthy", "fixed", "not-fixed", "unverified"]
    model: str
    model_sha256: str
    profiles: list[Profile]
    verified: Literal["run", "build", "command"] | None = None
    #: "tensorrt", "gpu", "driver", "onnxruntime", "python", "system" and "fusionsplit".
    environment: dict[str, Any] = field(default_factory=dict)
    settings: Settings = field(default_factory=Settings)
    #: The original model's, in order.
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    #: The numpy type of each output that an engine may give in another type.
    output_types: dict[str, str] = field(default_factory=dict)
    #: The records that `graph.fingerprint.describe` writes.
    barriers: list[dict[str, Any]] = field(default_factory=list)
    stages: list[Stage] = field(default_factory=list)
    #: The plugin that was proved: "native" (then `plugin_library` names it) or "python".
    plugin: Literal["native", "python"] | None = None
    plugin_library: str | None = None
    timing_cache: str | None = None
    shapes_guessed: bool = False
    baseline: Verdict | None = None
    confirmation: Verdict | None = None
    #: The fresh processes in which the engines passed every shape.
    passing_runs: int = 0
    #: False when a budget ran out before every barrier was shown to be needed.
    minimal: bool | None = None
    #: Labels of the nodes that fail by themselves.
    culprits: list[str] = field(default_factory=list)
    #: "cause" and "advice", for a failure that is recognised.
    diagnosis: dict[str, str] | None = None
    #: What else passed when no barrier did, each with a "name" and "how".
    workarounds: list[dict[str, str]] = field(default_factory=list)
    #: Milliseconds at the opt shape of profile 0, "before" and "after".
    latency_ms: dict[str, float] = field(default_factory=dict)
    #: The limits of this result: what was skipped, not compared or contradictory.
    notes: list[str] = field(default_factory=list)
    builds: int = 0
    whole_builds: int = 0
    work: float = 0.0
    seconds: float = 0.0
    probes: list[ProbeRecord] = field(default_factory=list)


@dataclass(frozen=True)
class Reduction:
    """What `reduce` wrote."""

    folder: Path
    #: The labels, in the original model, of the nodes that are left.
    nodes: list[str]
    original_nodes: int
    verdict: Verdict
    random_weights: bool
    environment: dict[str, Any]
    builds: int
    notes: list[str]


def read_report(path: Path) -> Report:
    """Read a report.json, given the file or its folder."""
    if path.is_dir():
        path /= FILE_NAME
    try:
        data = json.loads(path.read_bytes())
        if data["format"] != FORMAT:
            raise BadInput(f"{path} has format {data['format']}; this fusionsplit reads format {FORMAT}.")
        return _from_json(data)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise BadInput(f"{path} is not a fusionsplit report: {error!r}.") from None


def _from_json(data: dict[str, Any]) -> Report:
    values = {each.name: data[each.name] for each in fields(Report) if data.get(each.name) is not None}
    settings = values.get("settings", {})
    values["settings"] = Settings(**{**settings, "static_plugins": tuple(settings.get("static_plugins", ()))})
    values["profiles"] = _profiles(data["profiles"])
    values["stages"] = [stage_from_json(each) for each in data["stages"]]
    values["probes"] = [ProbeRecord(**each) for each in values.get("probes", [])]
    for name in {"baseline", "confirmation"} & values.keys():
        values[name] = Verdict.from_json(values[name])
    return Report(**values)


def stage_from_json(data: dict[str, Any]) -> Stage:
    return Stage(**{**data, "profiles": _profiles(data["profiles"])})


def _profiles(data: list[dict[str, list[list[int]]]]) -> list[Profile]:
    return [{name: ShapeRange(*map(tuple, shapes)) for name, shapes in each.items()} for each in data]
