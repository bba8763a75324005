"""From a PyTorch ExportedProgram to pipelines. Each step is a file, and `load` runs the first four:

reader     the exported graph -> our own small Graph, whose sizes are expressions and whose arguments have names
mutation   in-place operators -> pure ones
strides    `as_strided` stops depending on how tensors are laid out
folding    what doesn't depend on the inputs is computed now; repeated and dead work is dropped
rewrites   patterns that have a faster form
translate  operators -> Funcs, through `decompose` where there is no definition, and to the CPU as a last resort
"""
