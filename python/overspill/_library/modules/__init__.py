"""What a call of an offloaded module runs, compiled or not."""
