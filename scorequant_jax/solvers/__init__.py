"""The solvers, and the parts that they share."""
