"""The file readers that `ScoreStream` and the command line share. Start at `tables`."""
