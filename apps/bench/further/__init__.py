"""Six pipelines of other kinds than the image and linear algebra ones, to compare the autoscheduler on."""
