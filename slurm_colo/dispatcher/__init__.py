"""The service that places parked jobs and keeps the history."""
