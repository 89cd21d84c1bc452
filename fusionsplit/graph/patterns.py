"""Matching what a user typed against the names in a model."""

import difflib
import fnmatch
import heapq
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Generic, TypeVar

from fusionsplit.errors import BadInput

T = TypeVar("T")


class Names(Generic[T]):
    """Things by name. Each has several spellings, the most specific first."""

    def __init__(self, noun: str, entries: Iterable[tuple[Sequence[str], T]]) -> None:
        self._noun = noun
        self._entries = list(entries)
        self._exact: dict[int, dict[str, list[T]]] = defaultdict(lambda: defaultdict(list))
        for spellings, thing in self._entries:
            for rank, spelling in enumerate(spellings):
                if spelling:
                    self._exact[rank][spelling].append(thing)

    def match(self, pattern: str) -> list[T]:
        """What has exactly this name, or else what matches it as a glob. BadInput if nothing does."""
        for rank in sorted(self._exact):
            if pattern in self._exact[rank]:
                return self._exact[rank][pattern]
        # Real names hold brackets, so those are first taken as they stand.
        for glob in dict.fromkeys([pattern.replace("[", "[[]"), pattern]):
            fits = re.compile(fnmatch.translate(glob)).match
            if found := [thing for names, thing in self._entries if any(map(fits, filter(None, names)))]:
                return found
        closest = ", ".join(map(repr, self._closest(pattern))) or "none"
        raise BadInput(f"No {self._noun} matches {pattern!r}. The closest: {closest}.")

    def _closest(self, pattern: str) -> list[str]:
        matcher = difflib.SequenceMatcher(b=pattern.lower())

        def likeness(name: str, rough: bool) -> float:
            matcher.set_seq1(name.lower())
            return (matcher.quick_ratio() if rough else matcher.ratio()) + (pattern.lower() in name.lower())

        # The exact measure is quadratic in a name's length, so it only ranks a shortlist.
        shortlist = heapq.nlargest(300, self._exact[0], key=lambda name: likeness(name, rough=True))
        return heapq.nlargest(5, shortlist, key=lambda name: likeness(name, rough=False))
