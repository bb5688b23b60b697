"""A check's jobs, and what runs them: this process, or children."""
