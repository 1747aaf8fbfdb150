"""Every recipe in launch/, for real, on two hosts that are network namespaces."""

import json
import os
import shutil
import subprocess
import time
from contextlib import suppress

import psutil
import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from benchmarks.hosts import two_hosts
from tests.launch.cluster import PROGRAMS, start_slurm, start_ssh

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        os.geteuid() != 0 or not all(map(shutil.which, PROGRAMS)),
        reason="needs root, and: apt-get install iproute2 openssh-server pdsh slurmctld slurmd",
    ),
]

WORDS = ["<eos>", "<unk>", *map(str, range(30))]
SBATCH = "sbatch --wait --output {folder}/slurm.log --nodes 2 --ntasks-per-node 1 launch/slurm.sbatch"
# What to type on the first host, and on the second where the recipe needs that.
RECIPES = {
    "one_node": ["launch/one_node.sh 2"],
    "hostfile": ["launch/hostfile.sh {folder}/hostfile"],
    "no_ssh": [f"launch/no_ssh.sh {{folder}}/hostfile {node}" for node in range(2)],
    "mpirun": ["launch/mpirun.sh node0:1,node1:1 2"],
    "deepspeed_mpich": ["launch/deepspeed_mpich.sh {folder}/hostfile"],
    "slurm": [SBATCH],
    # Slurm 22.05 garbles MPICH's address once it lists several interfaces and passes 1,024 bytes.
    "slurm_mpi": [f"env SLURM_MPI_TYPE=pmi2 UCX_NET_DEVICES=eth0 {SBATCH} --transport mpi"],
    "torchrun": [f"launch/torchrun.sh node0 2 {node} 1" for node in range(2)],
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>").save_pretrained(folder)
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(WORDS), eos_token_id=0, **shape)).save_pretrained(folder)
    return folder


@pytest.fixture
def hosts(tmp_path):
    (tmp_path / "hostfile").write_text("# two hosts\nnode0 slots=1\nnode1 slots=1\n")
    write_data(tmp_path / "data.jsonl", range(30))
    with two_hosts() as hosts:
        yield hosts


def write_data(path, numbers):
    rows = [{"prompt": f"{a} {b} ", "completion": str(numbers[0])} for a in numbers for b in range(4)]
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def launch(hosts, folder, commands, *flags):
    if "slurm" in commands[0]:
        start_slurm(hosts, folder)
    else:
        start_ssh(hosts, folder)
    flags = ["--clients", 2, "--output", folder / "out", "--batch-size", 2, "--lr", 0.01, *flags]
    return [
        host.start(*line.format(folder=folder).split(), *flags)
        for host, line in zip(hosts, commands, strict=False)
    ]


def ranks(hosts):
    """The processes that have joined a run: the Python ones at the leaves of the launchers' trees."""
    found = []
    for process in (process for host in hosts for process in host.processes()):
        with suppress(psutil.Error):
            if "train" in process.cmdline() and "python" in process.exe() and not process.children():
                found.append(process)
    return found


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_trains_a_model(recipe, hosts, model, tmp_path):
    flags = ["--model", model, "--data", tmp_path / "data.jsonl", "--max-steps", 12]
    assert {process.wait(400) for process in launch(hosts, tmp_path, RECIPES[recipe], *flags)} == {0}
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert summary["steps"] == 12 and summary["sent_bytes"] > 0
    before, after = (load_file(folder / "model.safetensors") for folder in (model, tmp_path / "out/model"))
    assert not any(torch.equal(before[name], after[name]) for name in before)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_killed_rank_fails_the_command_and_leaves_no_rank_behind(recipe, hosts, model, tmp_path):
    flags = ["--model", model, "--data", tmp_path / "data.jsonl", "--max-steps", 100_000]
    processes = launch(hosts, tmp_path, RECIPES[recipe], *flags)
    metrics = tmp_path / "out/metrics.jsonl"
    while not (metrics.exists() and metrics.read_text().count("\n") > 1):
        assert all(process.poll() is None for process in processes)
        time.sleep(0.5)
    _, victim = ranks(hosts)
    victim.kill()
    assert 0 not in [process.wait(120) for process in processes]
    assert psutil.wait_procs(ranks(hosts), timeout=30)[1] == []


@pytest.mark.parametrize("recipe", ["mpirun", "deepspeed_mpich"])
def test_a_refusal_fails_the_command_under_mpi(recipe, hosts, model, tmp_path, capfd):
    flags = ["--model", model, "--data", tmp_path / "absent.jsonl"]
    assert 0 not in [process.wait(200) for process in launch(hosts, tmp_path, RECIPES[recipe], *flags)]
    assert "deca-ds: error: " in capfd.readouterr().err


def test_sharded_clients_on_two_hosts_agree_though_neither_can_see_the_others_data(hosts, model, tmp_path):
    (tmp_path / "hostfile").write_text("node0 slots=2\nnode1 slots=2\n")
    private = tmp_path / "private"
    private.mkdir()
    for index, host in enumerate(hosts):
        write_data(tmp_path / "staged", range(15 * index, 15 * index + 15))
        host.run(f"mount -t tmpfs none {private}; mv {tmp_path}/staged {private}/{host.name}.jsonl")
    (tmp_path / "data.jsonl").unlink()
    for host in hosts:
        assert host.start("ls", private, stdout=subprocess.PIPE).communicate()[0].split() == [
            f"{host.name}.jsonl".encode()
        ]

    files = [private / f"{host.name}.jsonl" for host in hosts]
    flags = ["--model", model, "--data", *files, "--max-steps", 48, "--output", private / "out"]
    assert [process.wait(500) for process in launch(hosts, tmp_path, RECIPES["no_ssh"], *flags)] == [0, 0]
    for host in hosts:
        host.run(f"cp -r {private}/out {tmp_path}/{host.name}")
    first, second = (load_file(tmp_path / host.name / "model/model.safetensors") for host in hosts)
    assert all(torch.equal(first[name], second[name]) for name in first)

    # The model has learnt from both files: each has one answer, which the other never gives.
    answers = torch.tensor([WORDS.index(str(number // 15 * 15)) for number in range(30)])
    prompts = torch.tensor([[WORDS.index(str(number)), WORDS.index("0")] for number in range(30)])
    before, after = (
        torch.nn.functional.cross_entropy(
            LlamaForCausalLM.from_pretrained(folder)(prompts).logits[:, -1], answers, reduction="none"
        )
        .view(2, 15)
        .mean(dim=1)
        for folder in (model, tmp_path / "node0/model")
    )
    assert (after < before).all()
