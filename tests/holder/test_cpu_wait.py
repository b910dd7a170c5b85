"""The supervisor subtracts two readings, and takes a rise of half the time for starvation."""

import os

from imexd.holder import ports


def test_the_total_never_falls_and_unreadable_time_counts_as_waiting(tmp_path, monkeypatch):
    monkeypatch.setattr(ports, "_folder_of", lambda _: tmp_path)
    wait = ports.CpuWait()

    def thread(name, seconds):
        (tmp_path / "task" / name).mkdir(parents=True, exist_ok=True)
        (tmp_path / "task" / name / "schedstat").write_text(f"5 {seconds * 10**9} 7\n")

    def read(now):
        seen = wait.read(1, now)
        return float(seen["waited"]), seen["waited_unknown"]

    thread("1", 2)
    thread("2", 50)
    assert read(100) == (52, "")
    (tmp_path / "task/2/schedstat").unlink()  # the thread ends during the reading
    assert read(130) == (82, "1")
    (tmp_path / "task/2").rmdir()
    thread("1", 5)
    assert read(131) == (85, "")


def test_a_real_process_can_be_read():
    seen = ports.CpuWait().read(os.getpid(), 10**6)
    assert (seen["waited_unknown"], 0 < float(seen["waited"]) < 10**6) == ("", True)
