"""Models × budgets × policies in worker processes. See docs/experiments.md."""
