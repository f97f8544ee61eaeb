"""The stated limits. Input past one is refused with `InvalidInputError`."""

MAX_AUDIO_HOURS = 72
MAX_UPLOAD_BYTES = 32 << 30
MAX_MESSAGE_BYTES = 64 << 20
MIN_SAMPLE_RATE = 1_000
MAX_SAMPLE_RATE = 768_000
MAX_CHANNELS = 32
MAX_ID_BYTES = 4096
MAX_LABELS = 64
MAX_LABEL_BYTES = 4096
MAX_FILTER_IDS = 1_000_000
MAX_TOP_K = 100_000
MAX_BATCH_CLIPS = 1024
MAX_PAGE_SIZE = 1000
MAX_TWO_STAGE_SECONDS = 480
MAX_SEARCH_ALL_SECONDS = 600
MAX_AUDIT_VERSIONS = 16
MAX_SHARDS = 256
MAX_DETAIL = 100
MAX_DIMENSIONS = 1024
MAX_VECTOR_VALUES = 1 << 27

# A server's concurrent calls of each load class. One more gets `OverloadedError`.
MAX_CALLS = {"searches": 128, "adds": 32, "long-calls": 16, "streams": 256, "other-calls": 64}
