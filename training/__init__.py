"""Trains the model files on public training audio: `python -m training WORK_DIR`."""
