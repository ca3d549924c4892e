"""Run the compared step on a rank, and record what transformers needs in order to repeat it."""

import os
import pickle
import sys
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from pathlib import Path

from swift_guard import settings
from swift_guard.cluster.barrier import all_gather_objects
from swift_guard.log import logger
from swift_guard.models import unused_tensors
from swift_guard.patching import swapped, user_code
from swift_guard.preflight.planning import pitfalls
from swift_guard.preflight.rehearsal import gradients, trainer_hooks
from swift_guard.preflight.rehearsal.trainer_hooks import TrainFunction
from swift_guard.preflight.rehearsal.transformers_check import aux_reference, distillation
from swift_guard.preflight.rehearsal.transformers_check.aux_reference import AuxLosses
from swift_guard.preflight.rehearsal.transformers_check.distillation import Distillation
from swift_guard.upstream import Batch, Model, Pipeline, Row, Tensors, Trainer, dist, mcore, mpu, torch


@dataclass
class MegatronStep:
    """What Megatron did in the compared step."""

    loss: float
    rows: list[Row]  # the encoded samples of all data-parallel replicas, one replica after the other
    # In full training, a tensor for each name in the checkpoint: 1 where the job trains the weight, and 0 elsewhere.
    trained: Tensors
    dpo_beta: float | None  # None unless the job is DPO
    distillation: Distillation | None  # None unless the job is GKD
    rows_per_mean: int  # SFT's gradient is that of the mean over groups of this many rows, of each group's mean loss
    aux_losses: AuxLosses | None
    has_router_biases: bool
    user_code: str | None  # the file of a plugin that takes part in the step
    known_causes: list[str]  # the job's own warnings about its config, and about tensors that it has not loaded


def run(pipeline: Pipeline, record_file: Path, *, fix_aux_losses: bool = False) -> None:
    """Train and save on this rank. Rank 0 also writes a pickled `MegatronStep` to `record_file`."""
    os.environ[settings.BALANCE.name] = '0'  # the check `layout` covers balancing
    if fix_aux_losses:
        os.environ[settings.AUX_LOSS.name] = 'apply'
    log = BufferingHandler(capacity=sys.maxsize)
    logger.addHandler(log)

    def train_and_record(trainer: Trainer, train: TrainFunction) -> None:
        stop_intended_bias_updates(trainer)
        trained = _trained_weights(trainer)
        plugin_file = user_code.in_step(trainer)

        rows: list[Row] = []
        gkd = distillation.describe(trainer)
        # GKD's data loader passes raw rows on. Its trainer encodes them, and calls the template's collator itself.
        collator_owner = trainer.template if gkd else trainer
        original_collator = collator_owner.data_collator

        def capture_rows(batch: list[Row], **options: object) -> Batch:
            rows.extend(_copy_of(row) for row in batch)
            collated = original_collator(batch, **options)
            if gkd:  # the labels do not pass through the model, which would wrap them into the small vocabulary
                collated['labels'] = collated['labels'].fmod(trainer.config.padded_vocab_size)
            return collated

        with swapped(collator_owner, data_collator=capture_rows):
            logged_metrics = train()

        args = trainer.args
        routers = _routers(trainer)
        step = MegatronStep(
            loss=trainer_hooks.metric_values(logged_metrics, 'loss')[0],
            rows=_rows_of_all_replicas(rows),
            trained=trained,
            dpo_beta=args.beta if args.rlhf_type == 'dpo' else None,
            distillation=gkd,
            rows_per_mean=args.global_batch_size if args.calculate_per_token_loss else args.micro_batch_size,
            aux_losses=aux_reference.describe(trainer, routers),
            has_router_biases=any(_has_bias(router) for router in routers),
            user_code=plugin_file,
            known_causes=pitfalls.config_warnings(trainer.config, args) + _load_warnings(log),
        )
        if dist.get_rank() == 0:
            record_file.write_bytes(pickle.dumps(step))

    trainer_hooks.run_pipeline(pipeline, train_and_record)


def _copy_of(row: Row) -> Row:
    """Return a row that the collator cannot change. Under CP, the collator pads a row's lists in place."""
    return {name: list(value) if isinstance(value, list) else value for name, value in row.items()}


def _load_warnings(log: BufferingHandler) -> list[str]:
    """Return the warnings of the patch `weight-names` that this rank has logged about unused tensors."""
    messages = [record.getMessage() for record in log.buffer]
    return [message for message in messages if message.startswith(unused_tensors.WARNING_START)]


def _routers(trainer: Trainer) -> list[Model]:
    """Return the routers of the model. The step has one pipeline stage, so every rank has all of them."""
    modules = trainer.unwrapped_models[0].modules()
    return [module for module in modules if isinstance(module, mcore.transformer.moe.router.Router)]


def _has_bias(router: Model) -> bool:
    return getattr(router, 'expert_bias', None) is not None


def stop_intended_bias_updates(trainer: Trainer) -> None:
    """Keep the routers' biases still, if the routers are trained.

    Megatron moves the bias of a trained router to balance the experts' load, and transformers has no such rule. The
    bias of a frozen router must not move, so there the rule stays on and a change is reported.
    """
    if any(_has_bias(router) and router.weight.requires_grad for router in _routers(trainer)):
        trainer.config.moe_router_bias_update_rate = 0.0


def _trained_weights(trainer: Trainer) -> Tensors:
    """Return `MegatronStep.trained`. All ranks must call this function."""
    if trainer.args.tuner_type != 'full':
        return {}
    ones = {}
    for model in trainer.unwrapped_models:
        for parameter in model.parameters():
            if parameter.requires_grad:
                ones[parameter] = torch.ones_like(parameter)
    return gradients.GradientExporter(trainer, as_saved=True).export(ones)


def _rows_of_all_replicas(rows: list[Row]) -> list[Row]:
    """Gather the rows of the step. All ranks of one data-parallel replica have the same rows."""
    is_first_of_replica = mpu.get_tensor_model_parallel_rank() == 0 and mpu.get_context_parallel_rank() == 0
    all_rows = []
    for replica_rows in all_gather_objects(rows if is_first_of_replica else []):
        all_rows += replica_rows
    return all_rows
