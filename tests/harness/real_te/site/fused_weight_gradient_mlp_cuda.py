"""apex's kernel that adds the output layer's weight gradient straight into Megatron's buffer."""


def wgrad_gemm_accum_fp32(inputs, output_gradient, buffer):
    buffer += (output_gradient.flatten(0, -2).float().T @ inputs.flatten(0, -2).float()).to(buffer.dtype)


wgrad_gemm_accum_fp16 = wgrad_gemm_accum_fp32
