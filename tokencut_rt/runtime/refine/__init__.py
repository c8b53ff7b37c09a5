"""Edge-aware mask refinement: the dense CRF and the bilateral solver."""
