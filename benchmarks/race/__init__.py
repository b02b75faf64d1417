"""The race: torch_dtr against checkpoints placed by hand, at equal peaks, on jobs of real size."""
