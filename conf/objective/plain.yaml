# Equation (9): the average EUBO.
name: plain
