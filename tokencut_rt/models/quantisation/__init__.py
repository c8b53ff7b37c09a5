"""Static int8 quantisation and its calibration files."""
