"""The command line, and all behind it. Nothing that a job imports may import this package."""
