"""Showing results as pages, tables and plots."""
