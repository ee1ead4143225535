"""Lightning's strategy, with its module offloaded."""

from overspill import _private

# The module below uses their private names as it is imported.
_private.require("torch")
_private.require("lightning")

from overspill._integrations.trainers.strategy import Strategy

__all__ = ["Strategy"]
