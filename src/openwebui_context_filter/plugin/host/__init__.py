"""Every import of Open WebUI, and every test of its version."""
