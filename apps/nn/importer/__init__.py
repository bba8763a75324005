"""The importer: from a model to pipelines. A reader, such as `pytorch`, makes the graph, and the rest is shared.

graph      the graph itself: types are the language's, constants are NumPy arrays, and sizes are SymPy expressions
folding    computes what doesn't depend on the inputs, and drops repeated and unused work
rewrites   replaces patterns that have a faster form
masks      splits an operation whose shape the data decides at the point where the host reads its count
translate  turns operators into Funcs, through the reader's decompositions if they have no definition
"""

from .. import ops as ops  # Importing the operator library registers its definitions.
