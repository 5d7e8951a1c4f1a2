"""LoRA adapters, and their conversion from and to peft."""
