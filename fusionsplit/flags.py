"""Builder settings in trtexec's words: reading the values of its flags, and writing them."""

import re
import shlex

from fusionsplit.errors import BadInput
from fusionsplit.settings import Settings

MIB = 1 << 20
#: trtexec's name for each `MemoryPoolType`.
POOLS = {
    "workspace": "WORKSPACE",
    "dlaSRAM": "DLA_MANAGED_SRAM",
    "dlaLocalDRAM": "DLA_LOCAL_DRAM",
    "dlaGlobalDRAM": "DLA_GLOBAL_DRAM",
    "tacticSharedMem": "TACTIC_SHARED_MEMORY",
}
TACTIC_SOURCES = ("CUBLAS", "CUBLAS_LT", "CUDNN", "EDGE_MASK_CONVOLUTIONS", "JIT_CONVOLUTIONS")


def parse_size(text: str) -> int:
    """Bytes, from a number of MiB or a number with the unit B, K, M or G."""
    size = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]*)?)\s*(?:(B)|([KMG])(?:I?B)?)?", text.strip().upper())
    if not size:
        raise BadInput(
            f"Cannot read the size {text!r}. Write MiB, as in 2048, or add B, K, M or G, as in 2G."
        )
    return int(float(size[1]) * 1024 ** "BKMG".index(size[2] or size[3] or "M"))


def parse_memory_pools(text: str) -> dict[str, int]:
    pools = {}
    for item in _items(text):
        name, _, size = item.partition(":")
        if name.strip() not in POOLS:
            raise BadInput(f"--memPoolSize takes POOL:SIZE, not {item!r}. The pools are {', '.join(POOLS)}.")
        pools[POOLS[name.strip()]] = parse_size(size)
    return pools


def parse_tactic_sources(text: str) -> dict[str, bool]:
    sources: dict[str, bool] = {}
    for item in _items(text):
        sign, name = item[0], item[1:].upper().replace("CUBLASLT", "CUBLAS_LT")
        if sign not in "+-" or name not in TACTIC_SOURCES:
            choices = ", ".join(TACTIC_SOURCES)
            raise BadInput(f"--tacticSources takes +NAME or -NAME, not {item!r}. The names are {choices}.")
        if sources.setdefault(name, sign == "+") != (sign == "+"):
            raise BadInput(f"--tacticSources turns {name} both on and off.")
    return sources


def _items(text: str) -> list[str]:
    return list(filter(None, (item.strip(" '\"") for item in text.split(","))))


def format_settings(settings: Settings) -> str:
    """The flags that give these settings, quoted for a shell. Empty for the defaults."""
    switches = {
        "--fp16": settings.fp16,
        "--bf16": settings.bf16,
        "--int8": settings.int8,
        "--fp8": settings.fp8,
        "--noTF32": not settings.tf32,
        "--stronglyTyped": settings.strongly_typed,
    }
    pool_names = {pool: name for name, pool in POOLS.items()}
    # No unit, since trtexec 8 reads every size as MiB.
    pools = [
        f"{pool_names.get(pool, pool)}:{size / MIB:.20f}".rstrip("0").rstrip(".")
        for pool, size in settings.memory_pools.items()
    ]
    sources = [("+" if on else "-") + name for name, on in settings.tactic_sources.items()]
    values = [
        ("--builderOptimizationLevel", settings.optimization_level),
        ("--memPoolSize", ",".join(pools) or None),
        ("--tacticSources", ",".join(sources) or None),
        *(("--staticPlugins", library) for library in settings.static_plugins),
        ("--calib", settings.calib),
        ("--config-script", settings.config_script),
    ]
    words = [flag for flag, on in switches.items() if on]
    return " ".join(
        words + [f"{flag}={shlex.quote(str(value))}" for flag, value in values if value is not None]
    )
