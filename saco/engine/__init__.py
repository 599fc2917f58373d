"""The sampling loop, its hooks, and loading a model. Other packages reach the networks through this one."""
