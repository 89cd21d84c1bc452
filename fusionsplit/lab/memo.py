"""Never paying twice, even when two threads ask at once."""

import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, TypeVar

from fusionsplit.probe.pool import Abandoned

Value = TypeVar("Value")


class Memo:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._futures: dict[Hashable, Future[Any]] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._futures

    def forget(self, key: Hashable) -> None:
        self._futures.pop(key, None)

    def get(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        asked = time.perf_counter()
        with self._lock:
            mine = key not in self._futures
            future = self._futures.setdefault(key, Future())
        if mine:
            try:
                future.set_result(compute())
            except BaseException as error:
                del self._futures[key]
                future.set_exception(error)
        elif isinstance(ended := future.exception(), Abandoned) and asked >= ended.when:
            return self.get(key, compute)
        return future.result()
