"""The one reader of SQL text, and what is known of settings by their names. Nothing here does I/O."""
