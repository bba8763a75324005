"""The reader of PyTorch models. Each step is a file, and `load` runs those after `exporting`.

exporting   traces the model, while `watching` and `python_state` note what the trace leaves out
            (`assigned_buffers` and `modes` put assignments to buffers, and autocast, into the trace)
reader      turns the exported graph into our own, whose sizes are expressions and whose arguments have names
mutation    replaces in-place operators with pure ones
strides     makes `as_strided` independent of how tensors are laid out

`operations` and `tensors` convert between the graph's terms and PyTorch's. During translation, `decompose` and
`spelling` replace an operator that has no definition with simpler ones.
"""

from . import fused as fused  # Importing it tells PyTorch of the operators that the rewrites introduce.
