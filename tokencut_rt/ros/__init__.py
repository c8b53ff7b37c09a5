"""The ROS 2 node's worker, parameters and messages. No module imports ROS at run time."""
