"""The default method: windows in, spans out. `pipeline` runs the stages in order.

Positions have three units. A *frame* is 16 ms. A *row* is a stored step of 128 ms. A *position*
is a query's half step of 64 ms, and position `2 * n` is centred on the query's step `n`.
"""
