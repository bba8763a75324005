"""What the autoscheduler learns from a pipeline's definitions before it decides anything."""
