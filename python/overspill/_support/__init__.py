"""Small tools that know nothing about offloaded models."""
