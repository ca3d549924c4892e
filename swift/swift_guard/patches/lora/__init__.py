"""LoRA"""
