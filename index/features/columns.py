"""The names of a segment's columns. They are part of the index format: never change a value."""

# One row per frame.
CODES_COLUMN = "codes"
CEPSTRA_COLUMN = "cepstra"
# One row per step.
EMBEDDINGS_COLUMN = "sketches"
# One row per block.
AUDIO_CLASS_COLUMN = "character"
WAVELET_COLUMN = "wavelet"
# One row per track.
HISTOGRAM_COLUMN = "histogram"

# One row per track, in the order of the fields of `kernels.divergence.Gaussian`.
GAUSSIAN_COLUMNS = ("mean", "deviation", "autocorrelation")
# In the order of the fields of `StoredFeatures`.
STORED_FEATURE_COLUMNS = (CODES_COLUMN, CEPSTRA_COLUMN, EMBEDDINGS_COLUMN)
