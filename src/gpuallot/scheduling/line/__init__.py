"""The line of jobs: who goes first, who gives way, and for whom room is kept."""
