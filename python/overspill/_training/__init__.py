"""Fine-tunes a causal language model: data, loss, loop and workload."""
