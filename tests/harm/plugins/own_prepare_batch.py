"""Replaces the function that moves a batch to the device, and reads the collator's mask there."""

from swift.megatron.trainers import base

original = base.prepare_batch


def prepare_batch(args, data, vp_stage=None):
    assert data['attention_mask'].ndim == 4
    return original(args, data, vp_stage)


base.prepare_batch = prepare_batch
