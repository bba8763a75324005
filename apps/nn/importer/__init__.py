"""The importer: from a model to pipelines. A reader, such as `pytorch`, makes the graph, and the rest is shared.

graph      the graph itself: types are the language's, constants are NumPy arrays, and sizes are SymPy expressions
folding    computes what doesn't depend on the inputs, and drops repeated and unused work
           (`growth` leaves out what would make a constant much larger)
rewrites   replaces patterns that have a faster form, among them `packed_weights`, `siblings` and `caches`
masks      splits an operation whose shape the data decides at the point where the host reads its count
translate  turns operators into Funcs, through the reader's decompositions if they have no definition
stateful   does so with the writes that `in_place` finds made in place, and for the methods of a module
"""

from .. import ops as ops  # Importing the operator library registers its definitions.
