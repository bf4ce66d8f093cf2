import time
from functools import partial

import pytest

from benchmarks.support.crew import Job, alone, side_by_side

pytestmark = pytest.mark.long


def write_until_told(folder):
    while not (folder / "enough").exists():
        with (folder / "marks").open("a") as file:
            file.write(".")
        time.sleep(0.001)


def marks_while_alone_and_after(folder):
    marks = folder / "marks"

    def added(seconds):
        before = marks.stat().st_size
        time.sleep(seconds)
        return marks.stat().st_size - before

    try:
        while not marks.exists():
            time.sleep(0.01)
        with alone(), alone():
            added(0.2)  # A signal takes a moment.
            meanwhile = added(0.3)
        return meanwhile, any(added(0.1) for _ in range(100))
    finally:
        (folder / "enough").touch()


def span():
    start = time.monotonic()
    time.sleep(0.2)
    return start, time.monotonic()


def test_others_stand_still_while_one_is_timed_and_large_jobs_never_meet(tmp_path):
    jobs = [
        Job("writer", partial(write_until_told, tmp_path), 5),
        Job("timer", partial(marks_while_alone_and_after, tmp_path), 5),
        Job("large", span, 6),
        Job("too large", span, 11),
    ]
    found = {name: future.result() for name, future in side_by_side(jobs, workers=2, room=10)}
    assert found["timer"] == (0, True)
    assert found["large"][1] <= found["too large"][0]
