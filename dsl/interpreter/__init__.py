"""The reference interpreter: definitions evaluated by NumPy, with no code in common with lowering."""
