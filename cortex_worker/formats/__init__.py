"""File formats: batch inputs and results, attachments and generated documents."""
