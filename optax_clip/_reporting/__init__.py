"""The report, which runs on the host, from what a watcher or a log recorded."""
