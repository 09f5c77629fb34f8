"""When to summarize, how, and where summaries are kept."""
