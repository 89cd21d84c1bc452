"""The cost of a job: every build, its log, and the budget."""

import itertools
import threading
from dataclasses import asdict
from pathlib import Path

from fusionsplit.lab.journal import Journal
from fusionsplit.progress import Progress
from fusionsplit.report.schema import ProbeRecord
from fusionsplit.verdict import Verdict

LOGS = "logs"


class OutOfBudget(Exception):
    """--max-builds or --time-limit was reached."""


class Ledger:
    def __init__(self, journal: Journal, scratch: Path, progress: Progress, max_builds: int | None) -> None:
        self._journal, self._scratch, self._progress = journal, scratch, progress
        self._builds_left = max_builds
        self.limited = max_builds is not None
        self._lock = threading.Lock()
        self.phase = "baseline"
        earlier = [value for key, value in journal.entries.items() if key.startswith("probe ")]
        self.records = [ProbeRecord(**value) for value in earlier]
        self._numbers = itertools.count(1 + max((record.number for record in self.records), default=0))

    def announce(self, phase: str, candidates: int) -> None:
        self.phase = phase
        self._progress.phase(phase, candidates)

    def spend(self, builds: int) -> None:
        """Before building. The budget is this command's: a resumed search gets a new one."""
        with self._lock:
            if self._builds_left is not None:
                if builds > self._builds_left:
                    raise OutOfBudget("--max-builds was reached")
                self._builds_left -= builds

    def record(
        self,
        phase: str,
        subject: str,
        nodes: int,
        builds: int,
        verdict: Verdict,
        log: str,
        whole: bool = True,
    ) -> None:
        with self._lock:
            number = next(self._numbers)
            name = f"{LOGS}/{number:04}.log" if log or verdict.message else None
            if name:
                draft = self._scratch / Path(name).name
                draft.write_text(f"{subject}\n{log}\n{verdict.message}\n", encoding="utf-8")
                self._journal.keep(draft, name)
            seconds = round(verdict.seconds, 3)
            record = ProbeRecord(
                phase,
                subject,
                nodes,
                verdict.status,
                verdict.step,
                verdict.signature,
                seconds,
                name,
                number,
                builds,
                whole,
            )
            self._journal.put(f"probe {number}", asdict(record))
            self.records.append(record)
        self._progress.probed(record, log)
