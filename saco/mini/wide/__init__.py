"""The wide dataset: 24 objects by three artists, at any position and size, in four languages and two styles."""
