"""The typed operations that queries need of a snapshot, local or sharded."""
