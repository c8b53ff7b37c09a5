"""Installation checks, and measurements of latency, throughput and power."""
