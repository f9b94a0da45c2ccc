"""Measurements that explain forgetting and never change training."""
