"""RGB-D instance segmentation, and the 3D boxes and grasps of objects."""
