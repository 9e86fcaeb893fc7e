"""`tccl selftest`: exact checks of every collective and path, and a soak."""
