"""`replay --jobs`: the line of control, run on a trace of jobs and teams."""
