"""Reverse-mode automatic differentiation, as a pass from Funcs to Funcs.

The adjoint of a Func holds, at each point, the derivative of the output by the Func's value there. Funcs are visited
consumers first. Each read `f[i]` in a definition makes a *contribution* to the adjoint of `f` at `i`, and once all of
the consumers of `f` have been visited, its contributions are summed into a new Func:

    out[x] = a[x] * a[x + 1]     gives     d_a[x] = d_out[x] * a[x + 1] + d_out[x - 1] * a[x - 1]

with each term guarded by the region of `out`. The result is ordinary Funcs, so it can be scheduled, printed,
interpreted and differentiated again.

- `grad` checks the arguments and drives the sweep, and `adjoints` holds its state.
- `chain_rule` and `derivatives` differentiate one expression.
- `transpose` sums contributions, as gathers wherever `solve` can invert their indices, and otherwise as scatters.
- `updates`, `scans` and `folds` reverse what has an order of steps.
"""
