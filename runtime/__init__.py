"""Programs, targets, devices and execution. Nothing here knows of the compiler."""
