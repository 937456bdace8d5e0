"""Transcripts are files of requests and their exact answers.

`format.py` defines the file. `run.py` and a server's `recorder.py` write it, `reading.py` reads
it, and `verify.py` checks it with one `replay.py` for each answer.
"""
