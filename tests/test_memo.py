import threading
import time

import pytest

from fusionsplit.lab.memo import Memo
from fusionsplit.probe.pool import Abandoned
from fusionsplit.search.parallel import in_background


def test_abandoned_work_is_taken_up_again_only_for_those_who_ask_afterwards():
    memo, started, killed, reasons = Memo(), threading.Event(), threading.Event(), []

    def slow():
        started.set()
        killed.wait()
        raise reasons[0]

    def waiter():
        future = in_background(memo.get, "key", lambda: "again")
        time.sleep(0.3)  # until it waits
        return future

    in_background(memo.get, "key", slow)
    started.wait()
    before = waiter()
    reasons.append(Abandoned())
    after = waiter()
    killed.set()
    assert after.result() == "again"
    with pytest.raises(Abandoned):
        before.result()
