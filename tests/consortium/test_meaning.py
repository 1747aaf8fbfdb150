"""Whatever changes the meaning of a token or a label stops everyone before the first step, by name."""

import shutil

import networkx as nx
import pytest

from benchmarks.loopback_sites import write_sites
from tests.consortium.parties import edit, in_background, make_job, part
from tests.training.runs import attempt, flags, summary, write_model, write_topics


def rows(path, labels, header="text,label"):
    cells = ["soup"] * header.count(",")
    path.write_text("\n".join([header, *(",".join([*cells, str(label)]) for label in labels * 6)]) + "\n")
    return path


def changed(folder, file, change):
    other = shutil.copytree(folder / "base", folder / "other")
    edit(other / file, change) if callable(change) else (other / file).write_text(change)
    return {"model": other}


def swap_two_words(tokenizer):
    words = tokenizer["model"]["vocab"]
    words["soup"], words["reef"] = words["reef"], words["soup"]


#: What the second site has of its own, and the words that name it.
MISMATCHES = {
    "config": (lambda at: changed(at, "config.json", lambda c: c.update(rms_norm_eps=0.1)), "rms_norm_eps"),
    "vocabulary": (lambda at: changed(at, "tokenizer.json", swap_two_words), "vocabulary"),
    "rules": (
        lambda at: changed(at, "tokenizer.json", lambda t: t.update(normalizer={"type": "Lowercase"})),
        "rules",
    ),
    "chat template": (
        lambda at: changed(at, "chat_template.jinja", "{{ messages[0].content }}"),
        "chat template",
    ),
    "weights": (lambda at: {"model": write_model(at / "other", seed=1)}, "weights"),
    "labels": (lambda at: {"data": rows(at / "own.csv", ["food", "sea"])}, "'sea'"),
    "shape": (lambda at: {"data": rows(at / "own.csv", ["food"], "prompt,completion")}, "shape"),
    "more columns": (lambda at: {"data": rows(at / "own.csv", ["food"], "title,text,label")}, "template"),
}


def stopped(runs, named):
    for run, site in zip(runs, [in_background(*flags(**run)) for run in runs], strict=True):
        outcome = site.result(100)
        assert outcome.code == 1 and named in outcome.text.partition("error:")[2], outcome.text
        assert not (run["output"] / "metrics.jsonl").exists()


def by_hand(folder):
    common = {"model": write_model(folder / "base"), "max_steps": 4, "timeout": 60}
    return [
        common
        | {
            "site": file,
            "output": folder / f"out-{site}",
            "data": write_topics(folder / f"{site}.csv", 30, site),
        }
        for site, file in enumerate(write_sites(folder, nx.path_graph(2), deadline=3))
    ]


@pytest.mark.parametrize("kind", MISMATCHES)
def test_between_sites(tmp_path, kind):
    (first, second), (own, named) = by_hand(tmp_path), MISMATCHES[kind]
    stopped([first, second | own(tmp_path)], named)


@pytest.mark.parametrize(
    ("one", "other", "named"),
    [
        ({"template": "{text} is"}, {"template": "{text} was"}, "template ({text} is against {text} was)"),
        ({"text_columns": "title"}, {"text_columns": "text"}, "columns"),
        ({"label_names": ["food", "sea"]}, {"label_names": ["sea", "food"]}, "label_names"),
        ({"label_names": ["food", "sea"]}, {}, "'0', '1'"),
    ],
)
def test_between_sites_with_other_flags(tmp_path, one, other, named):
    data = {"data": rows(tmp_path / "both.csv", [0, 1], "title,text,label")}
    stopped([run | data | own for run, own in zip(by_hand(tmp_path), (one, other), strict=True)], named)


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=[pytest.mark.slow] * (kind not in ("weights", "labels")))
        for kind in MISMATCHES
    ],
)
def test_under_a_job_also_if_all_sites_share_the_fault(tmp_path, kind):
    make_job(tmp_path, ("bank", "lab"))
    own, named = MISMATCHES[kind]
    own = own(tmp_path)
    stopped([part(tmp_path, "bank", **own), part(tmp_path, "lab", **own)], named)
    stopped([part(tmp_path, "bank"), part(tmp_path, "lab", **own)], "site lab does not keep to the job")


def test_sites_with_other_jobs(tmp_path):
    make_job(tmp_path, ("bank", "lab"))
    other = shutil.copy(tmp_path / "job.json", tmp_path / "other.json")
    edit(other, lambda content: content["job"]["settings"].update(max_steps=7))
    stopped([part(tmp_path, "bank"), part(tmp_path, "lab", config=other)], "max_steps (None against 7)")


def test_labels_of_one_launch(tmp_path):
    common = {"model": write_model(tmp_path / "base"), "max_steps": 2, "transport": "local"}

    def run(name, first, second, header="text,label", **more):
        files = [rows(tmp_path / f"{name}-0.csv", first), rows(tmp_path / f"{name}-1.csv", second, header)]
        return common | {"data": files, "output": tmp_path / name} | more

    numbered, spelled, hidden, *sound = attempt(
        1,
        run("numbered", [0, 1], [1, 2]),
        run("spelled", ["food", "sea life"], ["food", "sea"]),
        run(
            "hidden",
            ["food", "rice"],
            ["food", "sea"],
            eval_data=rows(tmp_path / "test.csv", ["food", "rice"]),
        ),
        run("skewed", ["food", "sea"], ["sea"], "review,category"),
        run("declared", ["food", "rice"], ["food", "sea"], label_names=["food=food", "rice=rice", "sea=sea"]),
    )
    assert numbered.code == spelled.code == hidden.code == 1
    assert "client 0 has the labels '0', '1', and client 1 has '1', '2'" in numbered.text
    assert "--label-names food=food sea=sea 'sea life=sea life'" in spelled.text and "'sea'" in hidden.text
    assert [outcome.code for outcome in sound] == [0, 0], sound
    assert list(summary(tmp_path / "declared")["prompt"]["answers"]) == ["food", "rice", "sea"]
