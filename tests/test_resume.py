"""A search survives being stopped, and leaves nothing running."""

import errno
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import CASES, auto, case_path, case_profiles, stand_in

import fusionsplit
from fusionsplit.lab.journal import Journal

pytestmark = pytest.mark.rtx
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="looks for leftover processes in /proc")

CASE = "matmul_concat_matmul"
FLAGS = ["--build-only", "--jobs=1"]


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return auto(CASE, tmp_path_factory.mktemp("whole"), *FLAGS)[1]


def start(folder, **variables):
    (folder / "profiles.json").write_text(json.dumps(CASES[CASE]["profiles"]))
    arguments = ["auto", case_path(CASE), "--profiles=profiles.json", "--noTF32", "-o", "out", *FLAGS]
    environment = {**os.environ, "STARTED_IN": str(folder), **variables}
    command = [sys.executable, "-m", "fusionsplit", *arguments]
    return subprocess.Popen(
        command, cwd=folder, env=environment, stderr=subprocess.PIPE, start_new_session=True
    )


def leftovers(folder):
    found = list(folder.glob(".fusionsplit-*"))
    for process in Path("/proc").glob("[0-9]*"):
        try:
            found += [process] * (f"STARTED_IN={folder}\0".encode() in (process / "environ").read_bytes())
        except OSError:
            continue
    return found


def assert_all_gone(folder):
    deadline = time.monotonic() + 20
    while leftovers(folder) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not leftovers(folder)


@linux_only
@pytest.mark.parametrize(
    ("how", "probes"), [("SIGKILL", 1), ("SIGKILL", 6), ("SIGKILL", -1), ("SIGINT", 4), ("SIGTERM", 9)]
)
def test_a_stopped_search_resumes_to_the_same_answer(how, probes, uninterrupted, tmp_path):
    process = start(tmp_path)
    for _ in range(probes % uninterrupted["builds"]):
        process.stderr.readline()
    os.killpg(process.pid, getattr(signal, how))
    assert b"Traceback" not in process.communicate()[1]
    assert_all_gone(tmp_path)

    result, report = auto(CASE, tmp_path, *FLAGS)
    assert "Resuming" in result.stderr
    assert report["barriers"] == uninterrupted["barriers"]
    # `builds` counts those of both commands. One may have been under way.
    assert 0 <= report["builds"] - uninterrupted["builds"] <= 1
    assert not (tmp_path / "out.resume").exists()


@linux_only
def test_a_worker_in_the_middle_of_a_build_ends_with_the_command(tmp_path):
    node = "/layers.8/twolinear/MatMul_18"
    process = start(tmp_path, **stand_in(edge=[node, node], effect="hang"))
    while len(leftovers(tmp_path)) < 4:  # the scratch folder, the command, its janitor and its worker
        time.sleep(0.1)
    time.sleep(2)
    process.kill()
    process.communicate()
    assert_all_gone(tmp_path)


def test_a_build_budget_ends_the_search_and_the_same_command_goes_on(uninterrupted, tmp_path):
    result, report = auto(CASE, tmp_path, *FLAGS, "--max-builds=10")
    assert (result.returncode, report["status"], report["builds"], report["stages"]) == (
        1,
        "not-fixed",
        10,
        [],
    )
    assert "--max-builds was reached" in result.stdout
    _, report = auto(CASE, tmp_path, *FLAGS, "--max-builds=10")
    assert (report["status"], report["builds"]) == ("fixed", uninterrupted["builds"])


def test_a_journal_serves_only_its_own_search(tmp_path):
    auto(CASE, tmp_path, *FLAGS, "--max-builds=3")
    result, report = auto(CASE, tmp_path, *FLAGS, "--max-builds=3", "--memPoolSize=workspace:1G")
    assert ("Resuming" in result.stderr, report["builds"]) == (False, 3)


def test_a_time_limit_ends_a_build_that_is_under_way(tmp_path):
    node = "/layers.8/twolinear/MatMul_18"
    result, report = auto(
        CASE, tmp_path, *FLAGS, "--time-limit=3", variables=stand_in(edge=[node, node], effect="hang")
    )
    assert (result.returncode, report["status"], report["baseline"]) == (1, "unverified", None)


def test_a_full_disk_is_no_verdict_and_loses_nothing(uninterrupted, tmp_path, monkeypatch):
    def search():
        settings = fusionsplit.Settings(tf32=False)
        options = {"output": tmp_path / "out", "settings": settings, "build_only": True, "jobs": 1}
        return fusionsplit.auto(case_path(CASE), case_profiles(CASE), **options)

    def put_until_full(journal, key, value, put=Journal.put):
        if len(journal.entries) < 12:
            return put(journal, key, value)
        with (journal.folder / "journal.jsonl").open("a") as file:
            file.write('\n{"key": "cut sh')
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "put", put_until_full)
        with pytest.raises(OSError, match="No space"):
            search()
    assert [path.name for path in tmp_path.iterdir()] == ["out.resume"]
    report = search()
    assert (report.barriers, report.builds) == (uninterrupted["barriers"], uninterrupted["builds"])


def test_two_searches_cannot_share_an_output(tmp_path):
    other = Journal(tmp_path / "out.resume", "another search")
    other.put("key", "value")
    result, _ = auto(CASE, tmp_path, *FLAGS)
    other.release()
    assert (result.returncode, "another search" in result.stderr) == (3, True)
    assert Journal(tmp_path / "out.resume", "another search").entries == {"key": "value"}


def test_a_proved_or_edited_result_is_never_lost(tmp_path):
    auto("conv1d_bias_sub", tmp_path, *FLAGS)
    assert auto("conv1d_bias_sub", tmp_path, *FLAGS, "--max-builds=1")[1]["status"] == "not-fixed"
    (kept,) = tmp_path.glob("out.*/model.onnx")
    assert fusionsplit.read_report(kept.parent).status == "fixed"
    page = tmp_path / "out/report.html"
    page.write_bytes(page.read_bytes().replace(b"not-fixed", b"NOT-FIXED"))
    assert auto("conv1d_bias_sub", tmp_path, *FLAGS)[0].returncode == 2


def test_a_later_release_resumes_a_saved_search(tmp_path, monkeypatch):
    def search():
        options = {"output": tmp_path / "out", "build_only": True, "max_builds": 3}
        return fusionsplit.auto(
            case_path(CASE), case_profiles(CASE), settings=fusionsplit.Settings(tf32=False), **options
        )

    search()
    monkeypatch.setattr("fusionsplit.lab.bench.__version__", "9.9.9")
    report = search()
    assert (report.environment["fusionsplit"], report.builds) == ("9.9.9", 6)


def test_a_search_saved_with_signatures_in_other_words_resumes_to_the_same_answer(uninterrupted, tmp_path):
    auto(CASE, tmp_path, *FLAGS, "--max-builds=3")
    journal = tmp_path / "out.resume/journal.jsonl"
    saved = journal.read_text()
    journal.write_text(saved.replace('more details", ', 'more details in compileGraph", '))
    assert journal.read_text() != saved
    report = auto(CASE, tmp_path, *FLAGS)[1]
    assert (report["barriers"], report["builds"]) == (uninterrupted["barriers"], uninterrupted["builds"])
