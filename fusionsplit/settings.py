"""Builder settings. The defaults are trtexec's."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Settings:
    fp16: bool = False
    bf16: bool = False
    int8: bool = False
    fp8: bool = False
    tf32: bool = True
    strongly_typed: bool = False
    optimization_level: int | None = None
    #: Bytes, by the name of a `MemoryPoolType` member, such as "WORKSPACE".
    memory_pools: dict[str, int] = field(default_factory=dict)
    #: Changes to the default tactic sources, by the name of a `TacticSource` member, such as "CUBLAS".
    tactic_sources: dict[str, bool] = field(default_factory=dict)
    #: The user's own plugin libraries.
    static_plugins: tuple[str, ...] = ()
    #: An INT8 calibration cache.
    calib: str | None = None
    #: A Python file whose `configure(builder, network, config)` runs before each build.
    config_script: str | None = None
