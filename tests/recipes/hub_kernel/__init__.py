"""Stands for a kernel from the Hub, and is laid out and named as those are."""

from . import layers

__all__ = ["layers"]
