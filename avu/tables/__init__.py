"""Reads users' tables, and turns them into rows of numbers."""
