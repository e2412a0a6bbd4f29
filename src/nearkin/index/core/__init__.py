"""The rows of an index: immutable segments, and the snapshots that edits make of them."""
