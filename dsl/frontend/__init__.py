"""The language that users write: algorithms, and schedules for them."""
