"""Let ms-swift run with releases of torch, megatron-core and mcore-bridge that are newer than it expects.

Each patch here is on only with the releases that have its fault. Where we can supply what a new release has removed or
changed, the job trains as before. Where we cannot, the job stops early with a message that names a release that works.
The files do not depend on each other. `patch_bridge_unwrap_model.py` is the simplest one to read first.

    patch_bridge_unwrap_model.py    mcore-bridge 1.8      Restores a function that ms-swift imports.
    patch_padding_mask_split.py     mcore-bridge 1.8      Splits the attention mask for context parallelism.
    patch_mtp_refusal.py            mcore-bridge 1.8      Refuses multi-token prediction where its gradients are wrong.
    patch_query_norm_refusal.py     megatron-core 0.19    Refuses a model to whose queries Megatron has added a norm.
    patch_fsdp_refusal.py           megatron-core 0.20    Refuses `--use_megatron_fsdp true`.
    patch_async_save_module.py      megatron-core 0.21    Restores a module that ms-swift imports.
    patch_torch_jit_script.py       torch 2.16            Restores `torch.jit.script` while upstream is imported.
    patch_tensor_pickles.py         torch 2.16            Lets pickled tensors load again, which a resume needs.

The tests in `tests/releases/` are skipped unless those releases are installed, as they are under `make test-stacks`.
docs/supported.md lists the tested combinations of releases.
"""
