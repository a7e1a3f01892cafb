"""The interface that hides the engine, and a file per engine."""
