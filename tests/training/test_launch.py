"""The commands as a user types them, through the real launchers."""

import os
import signal
import subprocess
import time
import uuid
from contextlib import contextmanager, suppress

import psutil
import pytest

from deca_ds.launcher import is_loopback
from tests.ranks import free_port, run_ranks
from tests.training import runs
from tests.training.runs import distance, flags, metrics, train


class Command:
    """Finds its processes by a mark in their environment, which orphans keep too."""

    def __init__(self, words, log):
        self.mark, self.log = uuid.uuid4().hex, log
        with log.open("w") as file:
            environment = os.environ | {"DECA_TEST_MARK": self.mark}
            self.process = subprocess.Popen(words, env=environment, stdout=file, stderr=subprocess.STDOUT)

    def processes(self):
        found = psutil.process_iter(["environ"])
        return [each for each in found if (each.info["environ"] or {}).get("DECA_TEST_MARK") == self.mark]

    def wait_for(self, words):
        deadline = time.monotonic() + 300
        while words not in self.log.read_text():
            assert self.process.poll() is None and time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.02)

    def finish(self):
        code = self.process.wait(300)
        assert not self.processes()
        return code, self.log.read_text()

    def kill(self):
        processes = self.processes()
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(processes, 30)


@contextmanager
def typed(folder, words):
    command = Command(words, folder / "log.txt")
    try:
        yield command
    finally:
        command.kill()


def deepspeed(ranks):
    return ["deepspeed", "--num_gpus", str(ranks), "--master_port", str(free_port()), "--module", "deca_ds"]


def test_a_local_run_listens_on_loopback_and_saves_when_terminated(inputs, tmp_path):
    run = inputs | {"output": tmp_path / "out", "max_steps": 400}
    with typed(tmp_path, ["deca-ds", *flags(**run)]) as command:
        command.wait_for("step 40/400")
        sockets = [each for process in command.processes() for each in process.net_connections()]
        command.process.terminate()
        code, text = command.finish()
    listening = [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN]
    assert listening and all(map(is_loopback, listening))
    assert code != 0 and text.count("interrupted, and saved at step") == 1, text
    assert len(metrics(run["output"])) < 400 and not (run["output"] / "model").exists()

    threads = run | {"transport": "local"}
    resumed, _ = train(1, threads | {"resume": True}, threads | {"output": tmp_path / "whole"})
    assert "Resuming from step 0." not in resumed
    assert distance(run["output"], tmp_path / "whole") == 0


def test_ctrl_c_reaches_every_process_and_saves_once(inputs, tmp_path):
    with typed(tmp_path, ["deca-ds", *flags(**inputs, output=tmp_path / "out", max_steps=400)]) as command:
        command.wait_for("step 40/400")
        for process in command.processes():
            process.send_signal(signal.SIGINT)
        code, text = command.finish()
    assert code != 0 and text.count("interrupted, and saved at step") == 1 and "Traceback" not in text, text


def test_ranks_that_the_clients_do_not_divide_give_one_message(inputs, tmp_path):
    with typed(tmp_path, [*deepspeed(3), *flags(**inputs, output=tmp_path / "out")]) as command:
        code, text = command.finish()
    assert code != 0 and text.count("cannot be divided evenly") == 1 and "Traceback" not in text, text


def test_an_error_of_all_ranks_is_printed_once_however_slowly_the_first_exits(inputs, tmp_path):
    words = flags(**inputs | {"model": tmp_path}, output=tmp_path / "out")
    first, second = run_ranks(2, runs.command, words)
    assert first.code == second.code == 1 and "cannot load the model" in first.text and not second.text


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"inner_step": 4}, "did you mean '--inner-steps'"),
        ({"data": "absent.csv"}, "absent.csv"),
        ({"label_column": "topic"}, "topic"),
    ],
)
def test_a_mistake_gives_one_line_before_anything_starts(inputs, tmp_path, mistake, message):
    with typed(tmp_path, ["deca-ds", *flags(**inputs | mistake, output=tmp_path / "out")]) as command:
        code, text = command.finish()
    assert code == 1 and message in text and len(text.splitlines()) == 1, text
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["fork", "spawn", "deepspeed", "mpi"])
def test_each_launcher_gives_the_model_that_threads_give(inputs, tmp_path, launcher):
    run, transport = inputs | {"max_steps": 12}, "mpi" if launcher == "mpi" else "torch"
    # With a second thread the command starts its ranks afresh, as it does on a GPU host.
    threaded = "import threading, time; threading.Thread(target=time.sleep, args=[600], daemon=True).start()"
    starts = {"deepspeed": deepspeed(2), "spawn": ["python", "-c", f"{threaded}; import deca_ds.__main__"]}
    start = starts.get(launcher, ["deca-ds"])
    with typed(tmp_path, [*start, *flags(**run, transport=transport, output=tmp_path / "ranks")]) as command:
        code, text = command.finish()
    assert code == 0, text
    train(1, run | {"transport": "local", "output": tmp_path / "threads"})
    assert distance(tmp_path / "ranks", tmp_path / "threads") == 0


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["rank", "command"])
def test_a_killed_process_takes_the_others_with_it(inputs, tmp_path, victim):
    with typed(tmp_path, ["deca-ds", *flags(**inputs, output=tmp_path / "out", max_steps=3000)]) as command:
        command.wait_for("step 300/")
        processes = command.processes()
        rank = psutil.Process(command.process.pid).children()[-1]
        (rank if victim == "rank" else command.process).send_signal(signal.SIGKILL)
        assert command.process.wait(120) != 0
        psutil.wait_procs(processes, 60)
        text = command.finish()[1]
    assert "Traceback" not in text and ("a rank was ended by SIGKILL" in text) == (victim == "rank"), text
    assert not (tmp_path / "out" / "model").exists()
