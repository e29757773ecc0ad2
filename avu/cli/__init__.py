"""The command line. It imports the rest lazily, so that help is quick."""
