"""The ledger: an audit log of each action and its actor."""
