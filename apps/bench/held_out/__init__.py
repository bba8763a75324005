"""Six pipelines that were written after the autoscheduler, to see how it does on what it was not made for."""
