"""Paddle: its fused kernels and its primitive programs, and its own functions for the ops."""
