"""Programs that show syncpool at work."""
