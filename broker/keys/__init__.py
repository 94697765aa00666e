"""API keys: who may call the broker, in which role, and for which team's tasks."""
