"""The watcher's side of the preload, the library in `preload/` that runs inside jobs."""
