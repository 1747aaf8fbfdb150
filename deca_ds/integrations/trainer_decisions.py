"""Callbacks that make every client's `Trainer` evaluate, save and stop at the same steps."""

from statistics import fmean
from typing import Any

from transformers import TrainerCallback

from deca_ds.errors import DisagreementError
from deca_ds.model_status import status_of
from deca_ds.world import World

#: Ends the name of a metric's mean over the clients.
POOLED = "_all_clients"

_SAME = (
    "eval_strategy",
    "save_strategy",
    "eval_on_start",
    "save_only_model",
    "load_best_model_at_end",
    "metric_for_best_model",
    "greater_is_better",
)
_FLAGS = ("should_log", "should_evaluate", "should_save", "should_epoch_stop", "should_training_stop")
#: Their callbacks act on the step number and on pooled metrics alone, or only report.
_PREDICTABLE = (
    "transformers.trainer_callback",
    "transformers.integrations.",
    "transformers.utils.",
    __name__,
)


def check_same_plan(args: Any, world: World) -> None:
    plans = world.gather({name: getattr(args, name) for name in _SAME})
    for peer, plan in plans.items():
        for name, value in plans[min(plans)].items():
            if plan[name] != value:
                raise DisagreementError(
                    f"{name} is {value!r} on client 0 but {plan[name]!r} on client {peer.client}; clients "
                    "evaluate and save together, so give all the same"
                )


class SharedResults(TrainerCallback):
    """Runs before the script's callbacks, so that they see what all clients share."""

    def __init__(self, world: World) -> None:
        self.world = world

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, Any], **_: Any) -> None:
        """Clients may hold different evaluation data, yet must pick the same best checkpoint."""
        name = args.metric_for_best_model
        if name is None or not name.endswith(POOLED):
            return
        name = name if name.startswith("eval_") else f"eval_{name}"
        # Absent when this is another of several evaluation sets.
        if (own := metrics.get(name.removesuffix(POOLED))) is not None:
            scores = [score for peer, score in self.world.gather(float(own)).items() if peer.shard == 0]
            metrics[name] = state.log_history[-1][name] = fmean(scores)

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        if self.world.site:  # it may have caught up with the others
            state.global_step = status_of(model).optimizer.steps

    def on_train_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        status_of(model).optimizer.finish()


class SharedDecisions(TrainerCallback):
    """Runs after the script's callbacks: what one of them asks for on any rank, all ranks do."""

    def __init__(self, world: World, callbacks: list[Any]) -> None:
        self.world = world
        self.names = [f"{type(callback).__module__}.{type(callback).__name__}" for callback in callbacks]
        self.needed = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Meeting at every step makes all wait for the slowest, so spare it where no surprise is possible.
        rhythm = [state.logging_steps, state.eval_steps, state.save_steps, args.eval_delay]
        plans = list(self.world.gather([self.names, rhythm]).values())
        self.needed = any(plan != plans[0] for plan in plans) or not all(
            name.startswith(_PREDICTABLE) for name in self.names
        )

    def _agree(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.needed:
            wishes = self.world.gather([flag for flag in _FLAGS if getattr(control, flag)])
            for flag in set().union(*wishes.values()):
                setattr(control, flag, True)

    on_step_end = on_epoch_end = on_evaluate = on_save = _agree

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        # Only Trainer's own periodic entry: a script may log what it likes on one rank.
        if "loss" in logs and "learning_rate" in logs:
            self._agree(args, state, control)
