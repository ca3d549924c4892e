"""Guard the flash-attention varlen path, which computes attention over packed sequences.

The crash: a job dies in its first step with `ValueError: basic_string::_M_create` in `FlashAttnVarlenFunc.apply`, or
with a segfault (https://github.com/modelscope/ms-swift/issues/9123).

The cause: FlashAttention-3's interface file is imported twice, under two names. The second import registers its torch
operators again, and torch frees the first ones. Transformer Engine still holds those, and so calls freed memory.

The fix: both names give one module, which runs once. Start reading at `patch_flash_attn_single_load.py`.
Four more patches guard the same path. All five are listed in the order in which a job reaches them:

    patch_flash_attn_single_load.py     On import: load FlashAttention-3 only once.
        fa3_layout.py                   Finds the installed copies of the interface file.
    patch_flash_attn_live_operators.py  Before the model is built: replace any freed operator with the live one.
        operators.py                    Finds freed operators.
    patch_attention_probe.py            Before the weights load: test each GPU's kernel, and fall back if one fails.
        selection.py                    Makes all ranks agree on one backend.
        probe.py, probe_child.py        Run the test in a child process.
        geometry.py                     Describes the head counts and sizes to test.
    patch_varlen_check.py               For each packed batch: check the sequence boundaries on the host.
        varlen.py                       Has the rules for those boundaries.
    patch_attention_errors.py           When a kernel raises: add the backend, the inputs and a remedy to the error.
        kernel_errors.py                Writes that explanation.

`backends.py` has the names of Transformer Engine's backends. Three smaller patches fix related problems:

    patch_flash_version_flag.py         Makes `--attention_backend flash_2` work with Transformer Engine up to 2.14.
    patch_fused_padding.py              Pads batches for cuDNN attention.
    patch_fla_modules.py                Lets Qwen3.5 find its linear-attention kernels in fla-core 0.6.1.

The tests: `tests/attention/test_patch_NAME.py` shows each fault with its patch off, and its absence with the patch on.
`python -m pytest tests/attention` runs them, and needs no GPU. `tests/stacks/test_reported_crash.py` reproduces the
crash itself with the real FlashAttention-3 binary. The page for users is docs/troubleshooting.md.
"""
