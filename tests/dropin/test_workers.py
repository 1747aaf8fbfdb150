"""A script's worker processes, under every start method."""

import json
import os
import subprocess
import sys

import pytest

from deca_ds.cli.main import main
from tests.ranks import run_ranks

PARTS = """
import dataclasses, json, multiprocessing, sys, torch, tqdm, deca_ds
tqdm.tqdm.get_lock()  # settles the start method, as any progress bar does
if "--join" in sys.argv:
    deca_ds.init_distributed(2, timeout=120)

@dataclasses.dataclass
class Batch:
    clients: list
    joined: bool

class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.world = deca_ds.current_world()
    def __len__(self):
        return 2
    def __getitem__(self, index):
        return [self.world.client, deca_ds.current_world().client]

def collate(rows):
    return Batch(rows[0], torch.distributed.is_initialized())

def train():
    loader = torch.utils.data.DataLoader(Rows(), num_workers=1, collate_fn=collate)
    batches = [dataclasses.asdict(batch) for batch in deca_ds.keep_in_step(loader) if type(batch) is Batch]
    with open(f"{__file__}.{deca_ds.current_world().client}", "w") as file:
        json.dump([multiprocessing.get_start_method(), batches], file)
"""


def script(method):
    if method is None:
        return f"{PARTS}\ntrain()"
    parts = PARTS.replace("tqdm.tqdm.get_lock()", "")
    return (
        f"{parts}\nif __name__ == '__main__':\n    multiprocessing.set_start_method({method!r})\n    train()"
    )


def launch(path, joins):
    if joins:
        return subprocess.run([sys.executable, path, "--join"], timeout=200).returncode
    os.chdir(path.parent)
    return main(["run", "--timeout", "120", path.name])


@pytest.mark.parametrize(
    ("method", "joins"),
    [
        (None, False),
        ("spawn", False),
        (None, True),
        ("forkserver", True),
        pytest.param("fork", False, marks=pytest.mark.slow),
        pytest.param("forkserver", False, marks=pytest.mark.slow),
        pytest.param("spawn", True, marks=pytest.mark.slow),
    ],
)
def test_workers_know_the_scripts_classes_and_their_client_but_do_not_join(tmp_path, method, joins):
    (path := tmp_path / "script.py").write_text(script(method))
    assert run_ranks(2, launch, path, joins) == [0, 0]
    for client in range(2):
        used, batches = json.loads((tmp_path / f"script.py.{client}").read_text())
        assert used == (method or "fork")
        # A forked worker has a copy of everything.
        assert batches == [{"clients": [client, client], "joined": used == "fork"}] * 2
