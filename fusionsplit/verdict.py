"""What a probe found, as plain data."""

from dataclasses import dataclass, field
from typing import Any, Literal

Step = Literal["parse", "build", "deserialize", "context", "run", "compare", "teardown", "command"]


@dataclass(frozen=True)
class Run:
    """One shape, run on one profile."""

    profile: int
    #: "given", "opt", "min", "max", "corner" or "interior".
    label: str
    shapes: dict[str, list[int]]
    passed: bool
    #: The relative L2 error of the worst output; None when nothing was compared or it is not finite.
    error: float | None = None
    #: Why it failed, or why it was not compared.
    note: str = ""


@dataclass(frozen=True)
class Verdict:
    #: A skip says nothing about the model: the candidate could not be tried.
    status: Literal["pass", "fail", "skip"]
    step: Step | None = None
    #: TensorRT's own words, or ours for a crash, a hang or a mismatch.
    message: str = ""
    #: The message without names and numbers: equal for the same failure in two models.
    signature: str = ""
    profile: int | None = None
    shapes: dict[str, list[int]] | None = None
    #: The inputs run so far, the last of which failed, each as the fields of a `probe.samples.Sample`.
    history: list[dict[str, Any]] = field(default_factory=list)
    #: The first output that differs, and by how much.
    tensor: str | None = None
    error: float | None = None
    #: Whether it failed only once the device memory was managed by the caller.
    user_memory: bool = False
    runs: list[Run] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def passed(self) -> bool:
        return self.status == "pass"

    @property
    def failed(self) -> bool:
        return self.status == "fail"

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Verdict":
        return cls(**{**data, "runs": [Run(**run) for run in data["runs"]]})
