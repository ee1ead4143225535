"""Runs a step's micro-batches through each unit on one fetch. See Note [Lockstep]."""
