"""An index in shards, and building one on Ray. Only `runtime` and its users import Ray."""
