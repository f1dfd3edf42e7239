"""The benchmark harness: loads, what a server does under them, and perf_analyzer."""
