"""The empty scene of a fixed camera, whose objects are not reported."""
