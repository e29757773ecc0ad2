"""Results as text, JSON, tables and pages."""
