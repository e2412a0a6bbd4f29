"""The user's own ids and tags for the rows of an index.

Inside an index, a row's id is always the order in which it was added. The ids that the user chose
are called *own ids*. They and the tags are kept in tables beside the index, by that inner id.
"""
