"""Run a rank's pipeline with a hand on its trainer."""

from collections.abc import Callable

from swift_guard.cluster.barrier import gathered
from swift_guard.patching import swapped
from swift_guard.upstream import Json, Pipeline, T, Trainer, dist, torch

Train = Callable[[], list[Json]]
_SAFE_LOSS_SCALE = 256.0


def run(pipeline: Pipeline, watch: Callable[[Trainer, Train], T]) -> T:
    """`watch` calls its second argument to train, and gets what the last rank logged."""
    from swift.megatron.callbacks.base import MegatronCallback

    prepare, logged, outcome = pipeline.prepare_trainer, [], []

    class Log(MegatronCallback):
        def on_log(self, logs: Json) -> None:
            logged.append({name: value for name, value in logs.items() if name in ('loss', 'grad_norm', 'eval_loss')})
            lower_the_loss_scale(self.trainer)

    def prepare_and_watch() -> Trainer:
        trainer = prepare()
        trainer.callbacks.append(Log(trainer))
        original = trainer.train

        def train(*data: object) -> list[Json]:
            original(*data)
            return gathered(logged if dist.get_rank() == dist.get_world_size() - 1 else [])[-1]

        trainer.train = lambda *data: outcome.append(watch(trainer, lambda: train(*data)))
        return trainer

    with swapped(pipeline, prepare_trainer=prepare_and_watch):
        pipeline.main()
    return outcome[0]


def lower_the_loss_scale(trainer: Trainer) -> None:
    """In fp16 it would take more steps to come down than there are."""
    for optimizer in getattr(trainer.optimizer, 'chained_optimizers', [trainer.optimizer]):
        if (scaler := getattr(optimizer, 'grad_scaler', None)) and (state := scaler.state_dict()):
            scaler.load_state_dict({**state, 'scale': torch.clamp(state['scale'], max=_SAFE_LOSS_SCALE)})


def series(logged: list[Json], name: str) -> list[float]:
    return [float('nan') if row[name] is None else row[name] for row in logged if name in row]
