"""Reading people's tables, and turning them into rows of numbers."""
