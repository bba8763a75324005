"""Reads from a schedule which tiles each kernel multiplies."""

from collections import defaultdict


def tiles_by_kernel(pipeline, schedule):
    """Returns texts such as "128×64×16", under the name of each Func that their kernel may be called after."""
    extents, tiles, kernel_mates = {}, defaultdict(list), defaultdict(set)
    for directive in schedule.directives:
        func = directive.subject
        match directive.name, directive.args:
            case "split", (_, _, inner, factor, _):
                extents[func, inner] = factor
            case "tile", (_, _, inners, factors, _):
                extents |= {(func, inner): factor for inner, factor in zip(inners, factors)}
            case "tensorize", (row, column, depth, *_):
                # A loop that was never split is taken whole, and the schedule doesn't say how long that is.
                tiles[func].append("×".join(str(extents.get((func, loop), "all")) for loop in (row, column, depth)))
            case "compute_at", (consumer, *_):
                kernel_mates[func].add(consumer)
            case "epilogue_of", (producer, *_):
                kernel_mates[producer].add(func)

    found = defaultdict(list)
    for func, shapes in tiles.items():
        mates = [func]
        for mate in mates:
            mates += [each for each in kernel_mates[mate] if each not in mates]
            found[pipeline.names.get(mate, mate.name)] += shapes
    return {name: ", ".join(dict.fromkeys(shapes)) for name, shapes in found.items()}
