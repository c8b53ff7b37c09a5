"""Readers for ROS messages and bags. They need no ROS installation."""
