"""The importer: from a PyTorch model to pipelines. Each step is a file; `load` runs those from `reader` to `folding`.

exporting  traces the model, while `watching` and `python_state` note what the trace leaves out
           (`assigned_buffers` and `modes` put assignments to buffers, and autocast, into the trace)
reader     turns the exported graph into our own, whose sizes are expressions and whose arguments have names
mutation   replaces in-place operators with pure ones
strides    makes `as_strided` independent of how tensors are laid out
folding    computes what doesn't depend on the inputs, and drops repeated and unused work
rewrites   replaces patterns that have a faster form
masks      splits an operation whose shape a mask decides at the point where the host reads its count
translate  turns operators into Funcs, through `decompose` if they have no definition, or else leaves them to the CPU
"""

from .. import ops as ops  # Importing the operator library registers its definitions.
