"""What accelerate's Accelerator and transformers' Trainer need to train an offloaded model."""
