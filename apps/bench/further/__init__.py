"""Six pipelines unlike those that the autoscheduler was developed on, with written schedules to compare it with."""
