"""Result sinks: image files, videos, COCO records and the preview server."""
