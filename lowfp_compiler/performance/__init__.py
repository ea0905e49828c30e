"""Measures or predicts time and traffic: of kernels, this machine, flash and the wire."""
