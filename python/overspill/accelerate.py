"""accelerate's Accelerator, with its models offloaded."""

from overspill import _private

# The module below uses their private names as it is imported.
_private.require("torch")
_private.require("accelerate")

from overspill._integrations.trainers.accelerator import Accelerator

__all__ = ["Accelerator"]
