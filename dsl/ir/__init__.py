"""The intermediate representation: typed expressions, index arithmetic and statements."""
