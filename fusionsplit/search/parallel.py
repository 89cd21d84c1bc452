"""Asking a slow predicate several questions at once, with answers that do not depend on timing."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, TypeVar

Item = TypeVar("Item")
Answer = TypeVar("Answer")


def in_background(work: Callable[..., Answer], *arguments: object) -> Future[Answer]:
    """Unlike an executor's, this thread is never waited for: an answer that nobody needs costs no time."""
    future: Future[Answer] = Future()

    def run() -> None:
        try:
            future.set_result(work(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def ordered(ask: Callable[[Item], Answer], items: Iterable[Item], jobs: int) -> Iterator[tuple[Item, Answer]]:
    """Each item with its answer, in order, with at most `jobs` asked ahead."""
    if jobs <= 1:
        return ((item, ask(item)) for item in items)
    return ordered_until(Future(), ask, items, lambda: jobs)


def ordered_until(
    end: Future[Any], ask: Callable[[Item], Answer], items: Iterable[Item], jobs: Callable[[], int]
) -> Iterator[tuple[Item, Answer]]:
    """As `ordered`, with jobs that come and go. No answer is waited for once `end` is done."""
    waiting = iter(items)
    asked: deque[tuple[Item, Future[Answer]]] = deque()
    while not end.done():
        more = itertools.islice(waiting, max(0, jobs() - len(asked)))
        asked.extend((item, in_background(ask, item)) for item in more)
        if not asked:
            return
        item, future = asked.popleft()
        if end not in wait([future, end], return_when=FIRST_COMPLETED).done:
            yield item, future.result()


def matching(holds: Callable[[Item], bool], items: Iterable[Item], jobs: int) -> Iterator[Item]:
    return (item for item, answer in ordered(holds, items, jobs) if answer)


def least(holds: Callable[[int], bool], low: int, high: int, jobs: int = 1) -> int:
    """A number in (low, high] that holds while the one before it does not.

    The caller knows that `high` holds and `low` does not. That stays true throughout, so the answer is one
    that was seen to hold even if the predicate is not monotone. Spare jobs ask what may be asked next; only
    the answers that plain bisection needs are waited for.
    """
    asked: dict[int, Future[bool]] = {}
    while high - low > 1:
        middle, *ahead = itertools.islice(_middles(low, high), jobs)
        if ahead and middle not in asked:
            asked.update((each, in_background(holds, each)) for each in (middle, *ahead) if each not in asked)
        if asked[middle].result() if middle in asked else holds(middle):
            high = middle
        else:
            low = middle
    return high


def _middles(low: int, high: int) -> Iterator[int]:
    """Every point that a bisection may ask about, the soonest first."""
    spans = deque([(low, high)])
    while spans:
        low, high = spans.popleft()
        if high - low > 1:
            yield (middle := (low + high) // 2)
            spans.extend([(low, middle), (middle, high)])
