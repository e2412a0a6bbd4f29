"""A proximity graph, searched greedily on byte codes and re-ranked exactly."""
