"""The name under which a pickled copy of a prepared model refers to its forward hook."""

from overspill._integrations.trainers.barriers import _before_forward

__all__ = ["_before_forward"]
