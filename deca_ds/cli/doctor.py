"""`deca-ds doctor`: what is installed, and what this machine can run."""

from argparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "Exits with 1 if training cannot work. `deca-ds selftest` checks the links between ranks."


def run(args: Namespace) -> int:
    from deca_ds.planning.installation import examine

    problems = 0
    for state, subject, text in examine():
        print(f"{state:8}{subject:14}{text}", flush=True)
        problems += state == "PROBLEM"
    print(
        f"\n{problems} problem(s) to solve."
        if problems
        else "\nReady to train. `deca-ds selftest` checks the links."
    )
    return int(problems > 0)
