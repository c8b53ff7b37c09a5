"""Foreground priors: UnionCut, and linear heads fitted to a teacher."""
