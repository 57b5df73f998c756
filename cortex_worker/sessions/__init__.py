"""The life cycle of a session: submit, admit, advance, recover."""
