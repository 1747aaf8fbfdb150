"""Writes the fixtures with the released commit: python -m tests.formats.write tests/formats/format-1.tar.xz"""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

RELEASE = "5bad953"
ROOT = Path(__file__).parents[2]


def write_with_release(folder):
    with tempfile.TemporaryDirectory() as release:
        source = subprocess.run(
            ["git", "archive", RELEASE, "deca_ds"], cwd=ROOT, check=True, capture_output=True
        )
        subprocess.run(["tar", "x", "-C", release], input=source.stdout, check=True)
        environment = os.environ | {"PYTHONPATH": f"{release}{os.pathsep}{ROOT}", "OMP_NUM_THREADS": "1"}
        environment.pop("PYTHONWARNINGS", None)  # the release makes calls that are deprecated by now
        code = "import sys; from tests.formats.write import write; write(*sys.argv[1:])"
        subprocess.run([sys.executable, "-P", "-c", code, folder, release], env=environment, check=True)


def write(folder, release):
    import networkx as nx

    import deca_ds
    from benchmarks.loopback_sites import write_sites
    from tests.formats import programs
    from tests.training.runs import write_model, write_topics

    assert deca_ds.__file__.startswith(release)
    folder = Path(folder)
    write_model(folder / "base", hidden_size=8, intermediate_size=12)
    write_topics(folder / "train.csv", 96, seed=0)
    write_sites(folder, nx.path_graph(programs.SITES), all_keys=False)
    for site in range(programs.SITES):
        write_topics(folder / f"site-{site}.csv", 24 * (1 + site), seed=site)
    programs.sites(folder)
    for kind in programs.SCHEDULERS:
        programs.scheduled(folder, kind)
    for preset in programs.PRESETS:
        for program in (programs.train, programs.state_dict, programs.deepspeed, programs.trainer):
            program(folder, preset)
    for script in folder.rglob("*.py"):  # DeepSpeed's own
        script.unlink()
    for last in folder.rglob(f"checkpoint-{programs.STEPS}"):
        shutil.rmtree(last)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as written, tarfile.open(sys.argv[1], "w:xz") as archive:
        write_with_release(written)
        archive.add(written, ".")
