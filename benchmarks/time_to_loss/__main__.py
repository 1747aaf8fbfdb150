"""How much sooner DECA, with default settings, reaches the held-out loss of each tuned peer.

    python -m benchmarks.time_to_loss DATA runs/time-to-loss

DATA holds tfns_train.csv, ag_news_train.csv and alpaca.json. Finished trials are not repeated. Each takes one core, or
the GPU if there is one. With --jobs, peers are tuned side by side; on a GPU, the chosen trials are then timed alone.
"""

import argparse
import multiprocessing
from functools import partial
from itertools import product
from pathlib import Path
from statistics import geometric_mean

import torch
from matplotlib.figure import Figure

from benchmarks.speed.models import PRETRAINED
from benchmarks.time_to_loss.methods import PEERS
from benchmarks.time_to_loss.search import Match, budget_of, match, tune
from benchmarks.time_to_loss.tasks import TASKS
from benchmarks.time_to_loss.trial import Trial, Trials


def table(matches: list[Match]) -> str:
    lines = [
        "| peer | task | examples | its batch and rate | its loss | its time, s | DECA's, s | sooner |",
        "|---" * 8 + "|",
    ]
    for trial, peer, seconds, bound in matches:
        cells = [PEERS[trial.method].title, TASKS[trial.task].title, trial.examples]
        cells += [f"{trial.batch_size}, {trial.settings['lr']:g}", f"{peer.test:.3f}", f"{peer.seconds:.0f}"]
        cells += [
            f"{bound}{seconds:.0f}",
            f"{bound.translate({60: '>', 62: '<'})}{peer.seconds / seconds:.1f}x",
        ]
        lines.append(f"| {' | '.join(map(str, cells))} |")
    lines.append("")
    for name in dict.fromkeys(one.trial.method for one in matches):
        mean = geometric_mean(one.peer.seconds / one.seconds for one in matches if one.trial.method == name)
        lines.append(f"{PEERS[name].title}: {mean:.2f}x in the geometric mean")
    return "\n".join(lines)


def plot(matches: list[Match], trials: Trials, path: Path) -> None:
    tasks = list(dict.fromkeys(one.trial.task for one in matches))
    figure, lines = Figure((2.9 * len(tasks), 3.1), layout="constrained"), {}
    for task, axes in zip(tasks, figure.subplots(1, len(tasks), squeeze=False)[0], strict=True):
        plain = matches[0].trial._replace(method="deca", task=task, batch_size=8, settings={})
        ours = [
            r for t, r in trials.known() if t == plain._replace(examples=t.examples) and r.seconds and r.test
        ]
        (lines["DECA"],) = axes.plot(*zip(*sorted((r.seconds, r.test) for r in ours), strict=True), "k.-")
        for trial, peer, *_ in (one for one in matches if one.trial.task == task):
            style = f"C{list(PEERS).index(trial.method)}o"
            (lines[PEERS[trial.method].title],) = axes.plot(peer.seconds, peer.test, style)
        axes.set(title=TASKS[task].title, xlabel="seconds", xlim=0)
    figure.supylabel("held-out loss", size="medium")
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=len(lines), frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS)[:4])
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument(
        "--budgets", type=int, nargs="+", default=[1, 3], help="Multiples of each task's short one."
    )
    parser.add_argument("--model", default=PRETRAINED)
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    torch.set_num_threads(1)
    args.output.mkdir(parents=True, exist_ok=True)
    starts = [
        Trial(peer, task, times * budget_of(task), model=args.model)
        for peer, task, times in product(args.peers, args.tasks, args.budgets)
    ]
    file = args.output / "trials.jsonl"
    if args.jobs > 1:
        with multiprocessing.get_context("spawn").Pool(args.jobs, torch.set_num_threads, (1,)) as pool:
            longest_first = sorted(starts, key=lambda start: -start.examples)
            pool.map(partial(tune, Trials(args.data, file, crowded=True)), longest_first, chunksize=1)
    trials = Trials(args.data, file)
    matches = [match(trials, start, budget_of(start.task)) for start in starts]
    print(table(matches))
    plot(matches, trials, args.output / "time_to_loss.png")


if __name__ == "__main__":
    main()
