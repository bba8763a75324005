"""Running a Program on a device: from a call's arguments to submitted commands and results."""
