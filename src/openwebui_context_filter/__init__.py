"""Context Filter for Open WebUI."""

__version__ = "3.0.0"
