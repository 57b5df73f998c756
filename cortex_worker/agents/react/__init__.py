"""The ReAct loop: a model calls tools until it returns a valid output."""
