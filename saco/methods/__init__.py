"""Concept removal methods. Each module holds a `Method` and its `Recipe`, which has its settings and builds it."""
