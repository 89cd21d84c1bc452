"""Who waits for whom in the pool of workers, against the stand-in for TensorRT."""

from concurrent.futures import wait

import pytest
from helpers import stand_in

from fusionsplit import Settings
from fusionsplit.probe.pool import Pool
from fusionsplit.search.parallel import in_background


@pytest.fixture
def pool(tmp_path, monkeypatch):
    for name, value in stand_in().items():
        monkeypatch.setenv(name, value)
    pool = Pool(tmp_path, Settings(), build_only=False)
    yield pool
    pool.close()


def ask(pool, role, **options):
    def lease():
        with pool.lease(role, **options) as worker:
            return worker.alive

    return in_background(lease)


def warm_up(pool, role):
    """So that only a queue can keep the next request waiting."""
    assert ask(pool, role).result(60)


def test_a_run_passes_the_builds_that_wait(pool):
    pool.jobs = 2
    with pool.lease("builder"), pool.lease("builder"):
        third = ask(pool, "builder")
        assert wait([third], 2).not_done
        assert ask(pool, "runner").result(60)
        assert not third.done()
    assert third.result(60)


@pytest.mark.parametrize(("jobs", "company"), [(1, "any"), (2, "idle"), (2, "none")])
def test_a_run_that_must_be_alone_waits_for_every_build(pool, jobs, company):
    pool.jobs = jobs
    warm_up(pool, "runner")
    with pool.lease("builder"):
        run = ask(pool, "runner", company=company)
        assert wait([run], 2).not_done
    assert run.result(60)


def test_no_build_starts_beside_a_run_that_must_be_alone(pool):
    pool.jobs = 2
    warm_up(pool, "builder")
    with pool.lease("runner", company="idle"):
        build = ask(pool, "builder")
        assert wait([build], 2).not_done
    assert build.result(60)


def test_a_fresh_build_goes_before_the_probes_that_wait(pool):
    served = []

    def queue(name, **options):
        def build():
            with pool.lease("builder", **options):
                served.append(name)

        queued, done = pool.next_request, in_background(build)
        queued.result(60)
        return done

    with pool.lease("builder"):
        builds = [queue("first"), queue("second"), queue("fresh", fresh=True)]
        assert pool.fresh_builds() == 1
    assert not wait(builds, 60).not_done
    assert served == ["fresh", "first", "second"]
