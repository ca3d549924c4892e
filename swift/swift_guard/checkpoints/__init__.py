"""Save checkpoints that can be trusted, and resume from them exactly.

A resumed job should repeat the losses of an uninterrupted run, and an exported model should have the loss that the
trainer measured. Each `patch_*.py` file stands alone, and opens with an explanation of its fault. Start with
`patch_whole_checkpoints.py` and `patch_auto_resume.py`. They build on `run/completion.py`, which holds the completion
marker, and on `run/resume.py`, which finds checkpoints.

Upstream saves weights in two formats. "mcore" is Megatron's sharded format, which can also hold the optimizer's state.
"safetensors" is the format of transformers and PEFT.

Complete and intact checkpoints:
    patch_whole_checkpoints.py, patch_checkpoint_checksums.py, patch_run_owner.py, patch_output_dir_check.py,
    patch_best_checkpoint.py, patch_checkpoint_links.py, patch_shard_size.py
    checksums.py                  Records and verifies the checksums of weight files.
    checksums_as_written.py       Takes checksums from memory while the files are written.
    checksum_reading.py           Takes checksums by reading files. checksum_sharing.py shares that among the nodes.
    space.py                      Checks that the output folder is writable and large enough.

Saving in the background:
    patch_background_saves.py
    background_save.py            The thread on rank 0 that writes and completes one checkpoint.
    save_coordinator.py           Makes all ranks wait for that thread, and reports its failure.
    snapshots.py                  Copies the exported weights that later steps would change.
    save_memory.py                Decides how much host memory the snapshots may take.

Resuming automatically:
    patch_auto_resume.py, hook_resume_guard.py
    job_identity.py               Decides whether a checkpoint belongs to this job.
    changeable.py                 Lists the flags and settings that may change on a resume.

Restoring the training state:
    patch_resume_*.py, patch_offload_checkpoint.py
    optimizer_compatibility.py    Decides whether this job can load the saved optimizer state.
    lr_schedule.py                Reapplies the command's learning-rate schedule after loading.
    offload_optimizer.py          Helpers for the optimizer of --optimizer_cpu_offload.

What the declarations of wrong results read from a job's files:
    resume_facts.py               Finds the checkpoint that a job resumed, its flags, and the steps since then.
    rate_curve.py                 Works out the learning rate that a job's flags give each step.
    layout_evidence.py, position_evidence.py, rotation_evidence.py, schedule_evidence.py
    lora_facts.py                 Says what a LoRA job has trained and saved.
    skipped_lora.py               Predicts which parts of an adapter PEFT skips.
    adapter_contents.py           Finds what an unpatched adapter lacks.
    merged_exports.py             Recognises a model from `swift export`, and samples its values.

LoRA and exports:
    patch_lora_*.py, patch_whole_adapter.py, patch_expert_adapter.py, patch_adapter_*.py,
    patch_router_adapter.py, patch_export_*.py, patch_side_files.py, patch_fewer_merges.py
    merged_copies.py              Deletes the merged copy of a checkpoint that is no longer the best.
    peft_targets.py               Finds the adapter config with which PEFT loads the most of an adapter.
    module_names.py               Gives an earlier adapter's tensors the names of the model's modules.

For the user's view, see docs/resume.md.
"""
