"""Unattended monitoring of stations: fetch, decode, date, spool, match and log.

Each station has two threads. One writes its audio to a spool on disk (`capture.py`), and the other
sends the spool to `Archive.monitor` (`matcher.py`). `supervisor.py` starts and stops them.
Worker processes decode the audio (`decoding.py`).
"""
