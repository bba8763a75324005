"""Six pipelines with written schedules: demosaicing, optical flow, resizing, k-means, covariance and n-body forces."""
