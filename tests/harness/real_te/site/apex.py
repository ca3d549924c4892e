"""ms-swift keeps --gradient_accumulation_fusion on only if this name imports."""
