"""The .pum language: pipelines and schedules as text. docs/pum.md describes it.

Reading goes document -> tokens -> grammar -> read_pipeline and read_schedule. `files.py` has `parse` and `to_text`.
"""
