import os
import sys
from pathlib import Path

from hypothesis import settings

os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
# Launchers and MPI are found beside the interpreter, whether or not the environment is activated.
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parents[1]), os.getenv("PYTHONPATH")])
)

# A deprecated call is an error where this repository makes it, in any process. Libraries answer for their own.
_OURS = r"(deca_ds|tests|benchmarks|experiments)\b"
_KINDS = ("DeprecationWarning", "PendingDeprecationWarning", "FutureWarning")
os.environ["PYTHONWARNINGS"] = ",".join(f"error::{kind}:/{_OURS}/" for kind in _KINDS)


def pytest_configure(config):
    for kind in _KINDS:
        config.addinivalue_line("filterwarnings", f"error::{kind}:{_OURS}")


settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
