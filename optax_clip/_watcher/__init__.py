"""The watcher, which runs on the device. It records, and judges nothing."""
