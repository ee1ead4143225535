"""transformers' Trainer, and its subclasses such as TRL's, on an offloaded model."""

from overspill import _private

_private.require("torch")  # The module below uses PyTorch's private names as it is imported.

from overspill._integrations.trainers.trainer import Trainer, TrainerMixin

__all__ = ["Trainer", "TrainerMixin"]
