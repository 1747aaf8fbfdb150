"""docs/sites.md word for word, with each party in a network and a folder of its own. Needs root."""

import os
import re
import shutil
import subprocess
import time
from contextlib import suppress

import psutil
import pytest

from benchmarks.hosts import switched_hosts
from tests.manual import blocks
from tests.sites.test_processes import _until
from tests.training.runs import TOPICS, distance, summary, write_model, write_topics

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        os.geteuid() != 0 or not all(map(shutil.which, ("unshare", "ip"))), reason="needs namespaces"
    ),
]
NAMES = ("clinic", "bank", "lab")


@pytest.mark.timeout(1500)
def test_three_sites_from_keys_to_one_model_though_one_misses_the_end(tmp_path):
    keys, make, check, rehearse, train, serve, *_ = blocks("docs/sites.md", "sh")
    # The Hub's cache, in which a tiny model stands in for the page's.
    cached = tmp_path / "hub/models--Qwen--Qwen2-1.5B"
    write_model(cached / "snapshots" / ("a" * 40))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("a" * 40)
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    homes, labels = {name: tmp_path / name for name in NAMES}, list(TOPICS)
    for number, home in enumerate(homes.values()):
        home.mkdir()
        write_topics(home / "notes.csv", 400, number, labels[: 3 - number // 2])

    with switched_hosts([f"{name}.example.org" for name in NAMES]) as hosts:
        host_of = dict(zip(NAMES, hosts, strict=True))

        def begin(name, script):
            own = script if script is make else re.sub(r"\bclinic\b", name, script)
            with (homes[name] / "log").open("w") as log:
                shell = ["sh", "-ec", f"cd {homes[name]}\n{own}"]
                return name, host_of[name].start(
                    *shell, env=environment, stdout=log, stderr=subprocess.STDOUT
                )

        def end(name, process):
            code, text = process.wait(900), (homes[name] / "log").read_text()
            assert code == 0, text
            return text

        def everywhere(script):
            return [end(*started) for started in [begin(name, script) for name in NAMES]]

        everywhere(keys)
        for name in NAMES[1:]:
            (homes["clinic"] / name).mkdir()
            shutil.copy(homes[name] / name / "public.json", homes["clinic"] / name)
        end(*begin("clinic", make))
        for name in NAMES[1:]:
            shutil.copy(homes["clinic"] / "job.json", homes[name])
        (job,) = {text.split()[1] for text in everywhere(check)}
        assert all("Ready to train" in text and "for 200 steps" in text for text in everywhere(rehearse))

        *others, (_, lab) = (begin(name, train) for name in NAMES)
        _until(lambda: "step 40/200" in (homes["lab"] / "log").read_text(), 300)
        for process in host_of["lab"].processes():
            with suppress(psutil.Error):
                if process.pid != host_of["lab"].pid:
                    process.kill()
        assert lab.wait(60)
        assert all("Waiting for lab." in end(*started) for started in others)
        _, server = begin("bank", serve)
        time.sleep(1)
        assert "from bank" in end(*begin("lab", train.replace("--compare-alone", "--compare-alone --resume")))
        assert server.poll() is None

    runs = [home / "runs" / name for name, home in homes.items()]
    for run in runs:
        own = summary(run)
        assert distance(run, runs[0]) == 0 and (own["job"], own["weights"]) == (
            job,
            summary(runs[0])["weights"],
        )
        assert own["attendance"]["bank"] == [[1, 200]] and 40 <= own["attendance"]["lab"][-1][1] < 200
        losses = own["comparison"]["scores"]["loss"]
        assert 8 <= own["comparison"]["examples"] < 40 and losses["together"][2] < losses["base"][1]
        assert "together - alone" in (run / "report.html").read_text()
