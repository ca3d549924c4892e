"""Core fix 1: device-agnostic placement through `get_device`.

ms-swift's Megatron trainers assume CUDA. On an Ascend NPU, some tensors stay on the CPU or land on another rank's
device, and the job fails with "Expected all tensors to be on the same device, but found at least two devices".
The report is https://github.com/modelscope/ms-swift/issues/8459.

These patches send every tensor to `swift_guard.device.get_device()`. Read them in this order:

    patch_device_placement.py     answers upstream's requests for `'cuda'` with this rank's device
    patch_device_binding.py       binds each rank, thread and worker to its device before it is used
    patch_reference_placement.py  moves the DPO reference model and the teacher model, which upstream can forget
    patch_placement_audit.py      names any tensor that is still misplaced, before the first step
    patch_mindspeed_repatch.py    keeps our wrappers in place when MindSpeed patches Megatron again
    patch_backend_check.py        says what to do if there is no accelerator or no Transformer Engine
    redirect.py, audit.py         the logic that these patches share

Each `patch_NAME.py` has its regression test in `tests/placement/test_patch_NAME.py`. The manual is docs/ascend.md.
"""
