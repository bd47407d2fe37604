"""Descriptions of hits and significant targets. None of them enters a p-value or a decision."""
