"""What a schedule says, checked and completed: the loops of every stage, and where each Func is computed and kept."""
