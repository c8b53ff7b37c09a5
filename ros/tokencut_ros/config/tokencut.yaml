/**:
  ros__parameters:
    rectified: auto  # by the image topic's name; or true, or false
    depth_tolerance: 0.1  # seconds between an image and its depth
    motion: false
    every_frame: false
    target_fps: 0.0  # 0: the preset's size
    warmup_size: [640, 480]  # the camera's width and height
    # The rest are examples. A value here would hide one of another type on the command line.
    # intrinsics: [525.0, 525.0, 319.5, 239.5]  # or a calibration file; it replaces camera_info
    # metres_per_unit: 0.0001  # by default, 16UC1 depth is millimetres and 32FC1 metres
    # cut:  # any of TokenCut's keywords
    #   roi: [200, 100, 520, 400]  # or a polygon as [x1, y1, x2, y2, ...], or a mask file
    #   depth_range: [0.2, 1.2]
    #   gripper_width: 0.085
    #   gallery: /data/parts.safetensors  # or a directory with a subdirectory for each class
    #   classes: [bolt, nut]
    #   background: /data/empty.png  # or a list of images, or auto
