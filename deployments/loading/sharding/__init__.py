"""Divides a model's weights among the ranks of a tensor-parallel replica."""
