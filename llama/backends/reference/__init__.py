"""Plain torch in float32, one sequence at a time: the oracle for the fast back ends."""
