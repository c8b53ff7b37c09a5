<?xml version="1.0"?>
<package format="3">
  <name>tokencut_ros</name>
  <version>0.2.0</version>
  <description>Finds and segments objects in a camera's images, with no labels.</description>
  <maintainer email="maintainers@example.invalid">The tokencut-rt contributors</maintainer>
  <license>MIT</license>

  <exec_depend>diagnostic_msgs</exec_depend>
  <exec_depend>geometry_msgs</exec_depend>
  <exec_depend>launch</exec_depend>
  <exec_depend>launch_ros</exec_depend>
  <exec_depend>launch_xml</exec_depend>
  <exec_depend>rcl_interfaces</exec_depend>
  <exec_depend>rclpy</exec_depend>
  <exec_depend>ros2launch</exec_depend>
  <exec_depend>sensor_msgs</exec_depend>
  <exec_depend>std_msgs</exec_depend>
  <exec_depend>tf2_msgs</exec_depend>
  <exec_depend version_gte="4.0.0">vision_msgs</exec_depend>

  <export>
    <build_type>ament_python</build_type>
  </export>
</package>
