"""The time grid that every feature shares. It is part of the index format.

A *frame* (16 ms) carries a ZCR code and MFCCs, a *step* (8 frames) an embedding, and a *block*
(8 steps) the statistics that clustering sums.
"""

SAMPLE_RATE = 8000
FRAME_SAMPLES = 128
STEP_FRAMES = 8
BLOCK_STEPS = 8
STEP_SAMPLES = STEP_FRAMES * FRAME_SAMPLES
BLOCK_SAMPLES = BLOCK_STEPS * STEP_SAMPLES
FRAME_SECONDS = FRAME_SAMPLES / SAMPLE_RATE
STEP_SECONDS = STEP_SAMPLES / SAMPLE_RATE

# The context of a step: no feature depends on samples further from it than this.
MARGIN_SAMPLES = 5 * STEP_SAMPLES
