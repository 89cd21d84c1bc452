"""Reading TensorRT's error messages: what one means, which failure it is, and which nodes it names."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from fusionsplit.known_failures import (
    HEALTHY_ADVICE,
    MISMATCH,
    NO_IMPLEMENTATION,
    OUT_OF_MEMORY,
    OVERFLOW,
    PARSE_FAILURE,
    RUN_FAILURE,
    TABLE,
    UNSUPPORTED_OP,
    UNTELLING,
    Diagnosis,
    Row,
)
from fusionsplit.verdict import Step

__all__ = [
    "HEALTHY_ADVICE",
    "OVERFLOW",
    "Diagnosis",
    "Finding",
    "diagnose",
    "explain",
    "named_nodes",
    "signature",
]


@dataclass(frozen=True)
class Finding:
    diagnosis: Diagnosis
    #: The line that gave it away, counted from 1.
    line_number: int
    line: str


#: What a failure means when its words are not in the table.
_BY_STEP = {"parse": PARSE_FAILURE, "run": RUN_FAILURE, "compare": MISMATCH}
#: How many lines may lie between a memory error and the missing implementation that it caused.
_JUST_BEFORE = 8
_WARNING = re.compile(r"\[[WIV]\]|\[W:|\b(?:WARNING|INFO|VERBOSE)\b|Skipping tactic")
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


def _expression(text: str) -> str:
    return re.escape(text.lower()).replace(r"\*", ".{0,2000}?") + (r"(?!\d)" if text[-1].isdigit() else "")


_PATTERNS = [(row, re.compile("|".join(map(_expression, row.texts)))) for row in TABLE]
_ANY_ROW = re.compile("|".join(pattern.pattern for _, pattern in _PATTERNS))


def match_row(line: str, step: Step | None = None) -> Row | None:
    line = line.lower()
    if not _ANY_ROW.search(line):
        return None
    anywhere = step in (None, "command")
    rows = (row for row, pattern in _PATTERNS if pattern.search(line))
    return next((row for row in rows if anywhere or not row.steps or step in row.steps), None)


def scan(lines: Iterable[str], step: Step | None = None) -> Finding | None:
    """The first telling line of a log, since later errors follow from it. Reads no further than that."""
    memory = None
    vague: dict[Diagnosis, Finding] = {}
    for number, line in enumerate(lines, 1):
        if "Successfully created plugin" in line:
            vague.pop(UNSUPPORTED_OP, None)
        if not (row := match_row(line, step)):
            continue
        finding = Finding(row.diagnosis, number, line.strip())
        if row.diagnosis is OUT_OF_MEMORY and _WARNING.search(line):
            # Healthy builds skip tactics for lack of memory too.
            memory = finding
        elif row.vague or "Skipping tactic" in line:
            vague.setdefault(row.diagnosis, finding)
        elif memory and NO_IMPLEMENTATION in line and number - memory.line_number <= _JUST_BEFORE:
            return memory
        else:
            return finding
    untelling = vague.pop(UNTELLING, None)
    return next(iter(vague.values()), memory or untelling)


def diagnose(text: str, step: Step | None = None) -> Diagnosis | None:
    """What an error message or a log means; None if it is not recognised."""
    if step == "compare":
        return MISMATCH
    finding = scan(text.splitlines(), step)
    if finding and finding.diagnosis is not UNTELLING:
        return finding.diagnosis
    return _BY_STEP.get(step or "", UNTELLING if finding else None)


#: Logged beside the real error on a machine with no GPU, or while the parser prints a node.
_NOISE = re.compile(r"CUDA driver version is insufficient|--- (?:Begin|End) node|While parsing node number")
_ASSERTION = re.compile(r"(?P<file>[\w.]+)(?P<line>:\d+): (?P<check>D?CHECK\w*\((?P<condition>.*?)\)) failed")
#: Myelin's name for a place in its source, with the error's words on the next line.
_BARE_PLACE = re.compile(r"(\[[\w.]+:\d+: [^\]\n]*\]) *\n")
#: Applied in order, to leave only the words that TensorRT's source holds.
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"^.*?Error Code \d+: [\w ]+\((.*?)\)?\s*$", r"\1"),
        # Myelin lists an error once for each place that has it, and TensorRT cuts a long list short.
        (r"^(\[[\w.]+:\d+: .*?); \[.*", r"\1"),
        (r" ?In compileGraph at \S+", ""),
        (r"^(?:\[[^\]]*\]:?\s*)+", ""),
        (r" ?In (\w+) at \S+", r" in \1"),
        (r"\{?ForeignNode\[.*\]\}?|\(Unnamed [^)]*\)(?: \[\w+\])?\w*", "_"),
        (r"""(?<!\w)(?:'[^']*'|"[^"]*")""", "_"),
        (r"^(?!crashed|hung)\S+: ", ""),
        (r"(\b(?:for|[Ii]n|of|at) (?:node|tensor|layer)|name:|Node -) \S+", r"\1 _"),
        (r"\[[^\]]*\]", "_"),
        (r"(?<!signal )(?<!\S)\S*[/\\\d]\S*", "_"),
        (r"_(?:[\s,]+_)+", "_"),
        (r"\s+", " "),
    ]
]


def signature(message: str) -> str:
    """The telling line without names and numbers: equal for one failure in a window and in its model."""
    lines = [line for line in _BARE_PLACE.sub(r"\1 ", message).splitlines() if line.strip()]
    telling = [line for line in lines if not _NOISE.search(line) and not _is_untelling(line)]
    finding = scan(telling)
    row = finding and match_row(finding.line)
    if finding and row and not row.vague:
        if assertion := _ASSERTION.search(finding.line):
            # One file can hold many a CHECK(false), which only their lines tell apart.
            line = assertion["line"] if assertion["condition"] in ("0", "false") else ""
            return f"{assertion['file']}{line}: {assertion['check']} failed"
        if row.diagnosis in (OUT_OF_MEMORY, RUN_FAILURE) or NO_IMPLEMENTATION in finding.line:
            # These lines vary from run to run, or hold layer names of any form.
            return row.diagnosis.name
        telling = [finding.line]
    text = next(iter(telling + lines), "")[:2000].strip()
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text[:200].strip(" .")


def _is_untelling(line: str) -> bool:
    row = match_row(line)
    return row is not None and row.diagnosis is UNTELLING


def named_nodes(message: str, labels: Iterable[str]) -> list[str]:
    """The labels that a message names, itself or through PyTorch's name for its output, in its order."""
    found = {}
    for label in labels:
        # A bare number would match line numbers and sizes.
        if label and label in message and not label.isdigit():
            whole = rf"(?:(?<![\w/.])|(?<=\.\.\.)){re.escape(label)}(?:_output_\d|(?![\w/]|\.\w))"
            if mention := re.search(whole, message):
                found[label] = mention.start()
    return sorted(found, key=found.__getitem__)


def explain(log: str | Iterable[str]) -> Finding | None:
    """Look up the error in a log, given as text or as lines, such as an open file."""
    lines = log.splitlines() if isinstance(log, str) else log
    return scan(_COLOUR.sub("", line) for line in lines)
