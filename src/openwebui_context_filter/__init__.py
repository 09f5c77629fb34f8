"""Context Filter for Open WebUI."""

__version__ = "2.0.0"
