"""Run a rank's pipeline so that a check can inspect the trainer before and after training."""

from collections.abc import Callable

from swift_guard.cluster.barrier import all_gather_objects
from swift_guard.patching import swapped
from swift_guard.upstream import Json, Pipeline, T, Trainer, dist, torch

# Trains, and returns the metrics that were logged: one dictionary for each step and each evaluation.
TrainFunction = Callable[[], list[Json]]

_RECORDED_METRICS = ('loss', 'grad_norm', 'eval_loss')
_MAX_LOSS_SCALE = 256.0


def run_pipeline(pipeline: Pipeline, inspect: Callable[[Trainer, TrainFunction], T]) -> T:
    """Run the pipeline, call `inspect(trainer, train)` where it would train, and return the result of that call.

    `inspect` must call `train` once. Every rank gets the same metrics from it: those that the last rank logged.
    """
    from swift.megatron.callbacks.base import MegatronCallback

    original_prepare_trainer = pipeline.prepare_trainer
    logged_metrics = []
    results = []

    class RecordMetrics(MegatronCallback):
        def on_log(self, logs: Json) -> None:
            logged_metrics.append({name: value for name, value in logs.items() if name in _RECORDED_METRICS})
            limit_loss_scale(self.trainer)

    def prepare_hooked_trainer() -> Trainer:
        """Return the pipeline's trainer, with a `train` method that goes through `inspect`."""
        trainer = original_prepare_trainer()
        trainer.callbacks.append(RecordMetrics(trainer))
        original_train = trainer.train

        def train_through_inspect(*datasets: object) -> None:
            def train() -> list[Json]:
                original_train(*datasets)
                is_last_rank = dist.get_rank() == dist.get_world_size() - 1
                return all_gather_objects(logged_metrics if is_last_rank else [])[-1]

            results.append(inspect(trainer, train))

        trainer.train = train_through_inspect
        return trainer

    with swapped(pipeline, prepare_trainer=prepare_hooked_trainer):
        pipeline.main()
    return results[0]


def limit_loss_scale(trainer: Trainer) -> None:
    """Lower the initial fp16 loss scale. A check has too few steps for the scaler to lower it by itself."""
    for optimizer in getattr(trainer.optimizer, 'chained_optimizers', [trainer.optimizer]):
        scaler = getattr(optimizer, 'grad_scaler', None)
        if not scaler:
            continue
        state = scaler.state_dict()
        if state:  # a constant loss scale has no state
            scaler.load_state_dict({**state, 'scale': torch.clamp(state['scale'], max=_MAX_LOSS_SCALE)})


def metric_values(logged_metrics: list[Json], name: str) -> list[float]:
    """Return the values of one metric in the order in which they were logged. None becomes NaN."""
    values = [entry[name] for entry in logged_metrics if name in entry]
    return [float('nan') if value is None else value for value in values]
