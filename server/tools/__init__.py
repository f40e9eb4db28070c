"""The tools behind the plan, loadtest, compare and study commands."""
