"""--expect: making sure that the failure at hand is the one that the user means."""

import re

from fusionsplit.errors import BadInput, Unavailable
from fusionsplit.probe.command import EXPECTED
from fusionsplit.verdict import Verdict


def expectation(expect: str | None) -> re.Pattern[str] | None:
    try:
        return None if expect is None else re.compile(expect)
    except re.error as error:
        raise BadInput(f"--expect is not a regular expression: {error}. Escape brackets with \\.") from None


def require_expected(baseline: Verdict, pattern: re.Pattern[str] | None) -> None:
    if pattern is None:
        return
    words = f"{baseline.step}: {baseline.message}"
    shown = baseline.signature == EXPECTED if baseline.step == "command" else pattern.search(words)
    if not (baseline.failed and shown):
        found = f"it fails at {words}" if baseline.failed else "it passes"
        raise Unavailable(f"The failure {pattern.pattern!r} was not reproduced: {found}")
