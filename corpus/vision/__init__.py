"""Decoding images and encoding them to features."""
