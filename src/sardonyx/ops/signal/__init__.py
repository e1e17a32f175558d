"""Fourier transforms, windows and filter banks, and the decoding of images."""
