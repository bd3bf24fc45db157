"""Run directories: saving, loading, resuming, exporting and uploading."""
