"""Pure, batched torch functions, written once for every device."""
