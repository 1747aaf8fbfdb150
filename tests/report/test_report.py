"""`deca-ds report` on the folders of real runs."""

import json
import os
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deca_ds.report.drawing import MOST_POINTS, thinned
from deca_ds.report.runs import Run
from tests.manual import shown_commands
from tests.training.runs import command, metrics, summary, train, write_topics

ODD = "_$\\x$<b>&amp;<script>日本"


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.texts = [], [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.texts.append((self.tags[-1] if self.tags else None, data))

    def within(self, tag):
        return [text for inside, text in self.texts if inside == tag and text.strip()]


def report(*words):
    code, text = command(["report", *map(str, words)])
    assert code == 0, text
    with open(text.strip(), encoding="utf-8") as file:
        return Page(file.read())


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def trained(inputs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    own = [write_topics(folder / f"{client}.csv", 12, seed=client) for client in range(2)]
    common = inputs | {"transport": "local", "max_steps": 12, "save_every": 0}
    train(
        1,
        common | {"output": folder / "demo", "clients": 3, "dirichlet": 0.5},
        common | {"output": folder / "wan", "compression": "int4", "data": own, "eval_data": own},
        common | {"output": folder / "alone", "clients": 1, "max_steps": 1},
    )
    return folder


@pytest.fixture
def runs(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(trained, tmp_path / "runs")


def test_the_manuals_pages_show_the_runs_and_need_nothing_else(runs):
    one, both = (report(*words[1:]) for words in shown_commands("docs/reports.md"))
    titles = {"Training loss", "Block timeline", "Graph", "Label skew"}
    assert titles | {"Time by phase", "Time by block", "Bytes by block"} <= set(one.within("h3"))
    scores = summary(runs / "demo")
    assert f"{scores['eval_before']['loss']:.3f} → {scores['eval']['loss']:.3f}" in one.within("td")
    assert {"client 2", *scores["blocks"]} <= set(one.within("text"))
    assert f"{scores['label_counts'][0]['food'] / scores['examples'][0]:.0%}" in one.within("td")

    assert both.within("h3").count("Distance between clients") == 1  # only where clients gossip
    assert "compression" in both.within("th") and "batch_size" not in both.within("th")
    assert f"{summary(runs / 'wan')['eval_clients'][1]['loss']:.3f}" in both.within("td")
    assert not {"script", "link", "img", "iframe"} & set(both.tags)
    assert all(value.startswith("#") for name, value in both.attributes if name.endswith(("href", "src")))


def test_time_and_bytes_by_block_add_up(runs):
    run, rows = Run.read(runs / "demo", "demo"), metrics(runs / "demo")
    assert run.by_block(run.clock).sum() == pytest.approx(summary(runs / "demo")["seconds"], abs=0.01)
    sent = run.by_block(run.columns["sent_bytes"])
    assert sent[0] == max(row["sent_bytes"] for row in rows if row["block"] == 0)
    assert sent.sum() == summary(runs / "demo")["sent_bytes"]


def test_users_text_stays_text(runs):
    folder = (runs / "demo").rename(runs / ODD)
    blocks = [ODD, *summary(folder)["blocks"][1:]]
    edit(folder / "summary.json", blocks=blocks, label_counts=[{ODD: 1}] * 3, phase_seconds={"</svg><b>": 1})
    edit(folder / "run_config.json", model=ODD, template=ODD)
    page = report(folder, runs / "alone")
    assert not {"b", "script"} & set(page.tags)
    assert "</svg><b>" in page.within("text")
    # Three legends, and the rows of three charts.
    assert page.within("text").count(ODD) == 6
    assert all(ODD in page.within(tag) for tag in ("h2", "th", "td", "dd"))


def test_a_killed_run_with_figures_that_are_not_finite_is_shown(runs):
    rows = metrics(runs / "demo")[:5]
    rows[3] |= {"loss": None, "client_loss": [None] * 3, "grad_norm": [None, 0, 1]}
    (runs / "demo/metrics.jsonl").write_text(
        "".join(f"{json.dumps(row)}\n" for row in rows) + '{"step": 6, "ro'
    )
    assert "5 so far" in report(runs / "demo").within("td")


def test_waiting_adds_up_over_a_resume(runs):
    rows = [
        row | {"wait_seconds": [s] * 3} for row, s in zip(metrics(runs / "demo"), (1, 4, 2, 3), strict=False)
    ]
    (runs / "demo/metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    assert Run.read(runs / "demo", "demo").total("wait_seconds").tolist() == [7] * 3


def test_a_long_run_of_many_clients_gives_a_small_page(runs):
    clients, noise = 40, np.random.default_rng(0)
    edit(runs / "demo/run_config.json", clients=clients)
    with (runs / "demo/metrics.jsonl").open("w") as file:
        for step in range(10_000):
            values = noise.random(clients).round(3).tolist()
            row = {
                "step": step + 1,
                "round": step // 2000,
                "block": step // 50 % 40,
                "loss": 1,
                "seconds": step,
            }
            print(
                json.dumps(row | {"sent_bytes": step, "client_loss": values, "grad_norm": values}), file=file
            )
    assert "median client" in report(runs / "demo").within("text")
    assert (runs / "demo/report.html").stat().st_size < 400_000


def test_only_a_report_of_the_same_runs_is_replaced_unasked(runs):
    for _ in range(2):
        report(runs / "alone", "--output", "page.html")
    for taken in ("page.html", runs / "wan/summary.json"):
        code, text = command(["report", str(runs / "wan"), "--output", str(taken)])
        assert code == 1 and "--overwrite" in text
    assert report(runs / "wan", "--output", "page.html", "--overwrite").within("h2") == ["wan"]


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("metrics.jsonl", None, "holds no metrics.jsonl"),
        ("metrics.jsonl", "", "no step yet"),
        ("metrics.jsonl", '{"step": "one"}\n', "metrics.jsonl, line 1"),
        ("run_config.json", None, "run_config.json"),
        ("run_config.json", '{"model": "m", "clients": 2, "topology": "ring", "seed": 0}', "with 2 clients"),
        ("summary.json", "[", "summary.json is not as"),
    ],
)
def test_a_damaged_folder_gets_one_message(runs, file, content, message):
    (runs / "demo" / file).unlink()
    if content is not None:
        (runs / "demo" / file).write_text(content)
    code, text = command(["report", str(runs / "demo")])
    assert code == 1 and message in text and "Traceback" not in text


@given(st.integers(1, 1000))
def test_thinning_keeps_every_point_on_a_straight_line(count):
    steps = np.arange(count, dtype=float)
    x, y = thinned(steps, np.stack([3 * steps + 1, steps * np.nan], 1))
    assert len(x) == min(count, MOST_POINTS)
    assert np.allclose(y[:, 0], 3 * x + 1) and np.isnan(y[:, 1]).all()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_reads_the_page_as_it_was_meant(runs, tmp_path):
    folder = (runs / "demo").rename(runs / ODD)
    written = report(folder, runs / "wan")
    quiet = "gpu", "quic", "background-networking", "component-update", "sync"
    options = [
        *(f"--disable-{name}" for name in quiet),
        "--no-first-run",
        f"--user-data-dir={tmp_path / 'profile'}",
    ]
    options += ["--no-sandbox"] * (os.geteuid() == 0)
    browser = ["chromium", "--headless", *options, "--dump-dom", (tmp_path / "report.html").as_uri()]
    seen = Page(subprocess.run(browser, capture_output=True, check=True, timeout=120).stdout.decode())
    assert seen.tags == written.tags and ODD in seen.within("text")
