import contextlib
import io
import subprocess
import sys

import pytest

from deca_ds.cli.main import main
from deca_ds.errors import DecaError
from deca_ds.training import selftest
from deca_ds.world import join
from tests.ranks import run_ranks


def _selftest():
    with contextlib.redirect_stdout(io.StringIO()) as output:
        return main(["selftest", "--clients", "2"]), output.getvalue()


def test_the_selftest_passes_with_sharded_clients_and_one_rank_reports():
    (code, report), *others = run_ranks(4, _selftest)
    assert code == 0 and others == [(0, "")] * 3
    assert report.startswith("clients: 2, shards: 2") and report.count("ok: ") == len(selftest.CHECKS)


def _over_a_corrupting_link():
    world = join(2)
    post = world.transport.post
    if world.client == 1:
        world.transport.post = lambda stamp, sends, receives: post(
            stamp, {peer: (tensor * 1.1).to(tensor.dtype) for peer, tensor in sends.items()}, receives
        )
    for check in (selftest.gossip, selftest.training):
        with pytest.raises(DecaError, match="is wrong by"), world.together():
            check(world)


def test_the_selftest_finds_a_link_that_corrupts_data():
    run_ranks(2, _over_a_corrupting_link)


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["torch", "mpi"])
def test_the_selftest_starts_its_own_ranks(transport):
    command = [sys.executable, "-m", "deca_ds", "selftest", "--clients", "3", "--transport", transport]
    result = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0 and result.stdout.count("ok: ") == len(selftest.CHECKS), result.stderr
