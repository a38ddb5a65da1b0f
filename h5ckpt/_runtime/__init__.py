"""The process itself: signals, forks, threads, waiting and memory."""
