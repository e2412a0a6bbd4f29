"""Model files and pickles: the container, and the frozen names under which classes are stored."""
