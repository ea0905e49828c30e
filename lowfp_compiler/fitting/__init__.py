"""Chooses the codes and scales of weights from calibration data: the suffix `+fit`."""
