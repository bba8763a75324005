"""Six pipelines from scientific computing, with written schedules.

They are a cosine transform, heat diffusion, shortest paths, a sparse product, stereo matching and tomography. The
autoscheduler's rules were set without them, so they show how it does on work that it was not made for.
"""
