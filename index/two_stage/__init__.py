"""The retrieval paper's method: a ZCR histogram filter, then ranking by K-L distance."""
