"""`deca-ds run`: a script of the user's, unedited, on several clients."""

__lazy_modules__ = ["transformers", "deca_ds.integrations.startup"]

import sys
from argparse import REMAINDER, ArgumentParser, Namespace
from pathlib import Path
from types import ModuleType
from typing import Literal

from pydantic import Field
from transformers import set_seed

from deca_ds import launcher
from deca_ds.cli.flags import add_settings, given
from deca_ds.config import Count, Settings
from deca_ds.errors import ConfigError
from deca_ds.integrations.startup import init_distributed


class ScriptConfig(Settings):
    clients: Count | None = Field(None, description="Number of clients. Unset: one for each rank.")
    site: Path | None = Field(None, description="This party's site file. All ranks are then one client.")
    transport: Literal["torch", "gloo", "mpi"] = Field("torch", description="What carries the gossip.")
    timeout: float = Field(1800, gt=0, description="Most seconds that a rank waits for another.")
    seed: int = Field(
        0, ge=0, lt=2**32, description="Set on all ranks before the script, so that new weights start equal."
    )


def add_arguments(parser: ArgumentParser) -> None:
    add_settings(parser, ScriptConfig)
    parser.add_argument("script", help="Its DeepSpeed config names the optimizer type DECA.")
    parser.add_argument("arguments", nargs=REMAINDER, help="Passed to the script, after --local_rank.")


def run(args: Namespace) -> None:
    config = ScriptConfig.parse(given(args, ScriptConfig))
    script = Path(args.script)
    if not script.is_file():
        raise ConfigError(
            f"there is no script {script}; put this command's own flags before the script's name"
        )
    clients = config.clients or (None if config.site else launcher.discover().size)
    world = init_distributed(clients, transport=config.transport, timeout=config.timeout, site=config.site)
    set_seed(config.seed)
    local_rank = [] if args.local_rank is None else [f"--local_rank={args.local_rank}"]
    sys.argv = [str(script), *local_rank, *args.arguments]
    sys.path.insert(0, str(script.resolve().parent))  # as `python script.py` has it
    # Spawned workers find the script by this file, and send its classes back under the second name.
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = ModuleType("__main__")
    main.__file__ = str(script.absolute())
    try:
        exec(compile(script.read_bytes(), main.__file__, "exec"), vars(main))
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code:
            world.close()  # so that no client waits for this one, and it waits for none
        raise
