"""Planning: what a schedule means for each Func. The passes here change a `Plan` in place, and infer no bounds."""
