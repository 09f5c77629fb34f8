"""Context Filter for Open WebUI."""

__version__ = "1.0.1"
