"""From a plan to the statements of one kernel: bounds inside it, storage, loops and barriers."""
