"""Long-term memory: recalls a user's facts for a session, and captures new facts from it."""
