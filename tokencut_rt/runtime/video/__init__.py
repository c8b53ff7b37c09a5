"""Video: recordings, live streams, tracking and optical flow."""
