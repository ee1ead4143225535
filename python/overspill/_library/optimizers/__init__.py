"""Optimizers, and the steps that they ask the engine for."""
