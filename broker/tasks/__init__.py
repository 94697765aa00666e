"""Tasks: started by an orchestrator, renewed up to a deadline, and ended through any crash."""
