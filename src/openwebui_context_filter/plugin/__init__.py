"""The modules that make up context_filter.py. They share one namespace once built."""
