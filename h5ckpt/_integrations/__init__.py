"""Adapters for training frameworks. Each keeps to itself the private names that it needs of its framework."""
