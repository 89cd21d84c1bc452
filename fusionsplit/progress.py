"""What a job tells while it works."""

from fusionsplit.report.schema import ProbeRecord


class Progress:
    """Says nothing; subclass it to listen. Its methods are called from several threads."""

    def say(self, text: str) -> None:
        """Something that the user should know."""

    def phase(self, name: str, candidates: int) -> None:
        """What the search is doing, and how many candidates that has left."""

    def probed(self, record: ProbeRecord, log: str) -> None:
        """A probe has its verdict."""
