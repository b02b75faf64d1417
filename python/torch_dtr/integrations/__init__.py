"""Callbacks for trainers. Each module imports its framework, so this one imports neither."""
