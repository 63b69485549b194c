"""Tensor operations. Each selects its CPU kernel or its GPU form, so that models need no device branch."""
