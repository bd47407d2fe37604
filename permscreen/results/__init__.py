"""The output tables and records."""
